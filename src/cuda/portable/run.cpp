#include "cuda/portable/run.hpp"

#include "cuda/portable/kernels.hpp"
#include "cuda/portable/pair_tokens.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/rows/rows.hpp"
#include "plan/activations.hpp"

namespace ng::portable {
namespace {

// One call's launches.
struct Call {
  gpu::Placement placement;
  Workspace workspace;
  uint8_t* memory;

  template <class Plan, class Problem>
  Call(const Plan& plan, const Problem& problem, const Device& device, const Context& context)
      : placement(context.stream, problem.options, device.sms),
        workspace(workspace_for(plan, problem)),
        memory(static_cast<uint8_t*>(context.workspace)) {}

  [[nodiscard]] GemmProblem with_quantized_a(const GemmProblem& problem) const {
    return gpu::with_quantized_a(problem, memory + workspace.tokens, placement);
  }

  [[nodiscard]] View integers(size_t offset, int64_t rows, int64_t cols) const {
    return {.data = memory + offset, .dtype = NG_INT32, .rows = rows, .cols = cols, .row_stride = cols};
  }
};

Operand operand_of(const View& view) {
  return {static_cast<const uint8_t*>(view.data), bytes_of(view.dtype, view.group_stride),
          bytes_of(view.dtype, view.row_stride)};
}

// problem.a is in the MMA's type.
Params params_for(const GemmPlan& plan, const GemmProblem& problem, int channels, const Call& call) {
  Params params{};
  params.schedule = schedule_for(plan, problem, channels);
  params.layout = layout_for(problem, plan.tile_m, plan.stages);
  params.grouping = problem.grouping;
  params.groups = problem.groups;
  params.tokens = operand_of(problem.a);
  params.weights = operand_of(problem.b);
  params.gemm = gpu::Gemm(problem.a, problem.b, problem.bias);
  params.out = problem.out;
  params.out_is_aligned = has_vector_rows(problem.out);
  if (plan.split_k > 1) params.parts = reinterpret_cast<float*>(call.memory + call.workspace.parts);
  params.part_row_stride = part_columns(problem, channels);
  params.part_stride = problem.a.groups * problem.a.rows * params.part_row_stride;
  return params;
}

// The planner has refused a format that is not in the table.
template <size_t kRow = 0>
Kernel kernel_for(KernelKind kind) {
  if constexpr (kRow + 1 < kKernels.size()) {
    if (kind != kKernels[kRow]) return kernel_for<kRow + 1>(kind);
  }
  return compiled<kKernels[kRow].format, kKernels[kRow].mma>();
}

void launch(const Params& params, KernelKind kind, const gpu::Placement& placement) {
  const GemmSchedule& schedule = params.schedule;
  const auto run = [&](Kernel kernel, int threads, int parts) {
    const int64_t units =
        is_counted(params.grouping) ? placement.sms : int64_t{schedule.dense_tiles()} * parts;
    gpu::launch(
        kernel,
        placement.grid(static_cast<int>(std::min<int64_t>(units, placement.sms)), threads, params.layout.end),
        placement.stream, params);
  };
  run(kernel_for(kind), kConsumerThreads + kProducerThreads, schedule.split_k.value);
  if (params.parts != nullptr) run(join_kernel(), kConsumerThreads, 1);
}

// `up_params` needs only to be told where its activations go.
void launch_layer(const LayerPlan& plan, Params up_params, KernelKind up_kind, GemmProblem down,
                  const Experts& experts, const Call& call) {
  void* hidden = call.memory + call.workspace.hidden;
  down.a = plan::hidden_rows(experts, down.a.groups, down.a.rows, hidden);
  up_params.gemm.gate(experts, down.a);
  if (experts.weight_only()) up_params.out = down.a;
  launch(up_params, up_kind, call.placement);
  launch(params_for(plan.down(), down, 0, call), kind_for(down), call.placement);
}

View rows_of(const View& view, int64_t first, int64_t count) {
  View rows = from_row(view, first);
  rows.rows = count;
  return rows;
}

// Sort the pairs by expert, multiply them as two grouped GEMMs, and sum each token's rows.
void run_pass(const MoePlan& plan, const MoeProblem& problem, const Call& call, int64_t first,
              int64_t tokens) {
  const Workspace& workspace = call.workspace;
  const gpu::Placement& placement = call.placement;
  auto [up, down] = pass_gemms(problem, tokens);

  SortProblem sort;
  sort.ids = rows_of(problem.ids, first, tokens);
  sort.bucket_map = problem.expert_map;
  sort.buckets = problem.experts();
  sort.rows = call.integers(workspace.pair_rows, tokens, problem.top_k());
  sort.offsets = call.integers(workspace.offsets, 1, problem.experts() + 1);
  sort.row_tokens = call.integers(workspace.row_tokens, 1, up.a.rows);
  gpu::run(sort, placement, call.memory + workspace.sort);
  up.groups = down.groups = sort.offsets;

  // Tokens that are e4m3 already are read in place, since their scales may span passes.
  const bool in_place = problem.x.dtype == NG_E4M3;
  const int first_token = in_place ? static_cast<int>(first) : 0;
  const View weights = rows_of(problem.weights, first, tokens);
  const StaticScale static_scale = problem.token_scaling.static_scale;
  GemmProblem source = up;
  source.a = in_place ? problem.x : rows_of(problem.x, first, tokens);
  down.out.data = call.memory + workspace.expert_outputs;
  Params up_params = params_for(plan.up(), up, problem.intermediate(), call);
  View rows;
  if (problem.has_tokens_by_pair()) {
    // They borrow the experts' outputs, which the first GEMM does not need.
    rows = problem.weight_only() ? down.out : plan::grouped_rows(1, up.a.rows, up.a.cols, down.out.data);
    const View x = static_scale.present() ? source.a : call.with_quantized_a(source).a;
    write_pair_tokens({.x = x,
                       .first_token = first_token,
                       .x_scales = gpu::ScaleTable(x),
                       .static_scale = static_scale,
                       .rows = sort.rows,
                       .ids = sort.ids,
                       .expert_map = problem.expert_map,
                       .weights = problem.weight_on_input ? weights : View{},
                       .out = gpu::GroupRows(rows),
                       .weight_only = problem.weight_only()},
                      placement);
  } else {
    rows = call.with_quantized_a(source).a;
    up_params.row_tokens = static_cast<const int*>(sort.row_tokens.data);
    up_params.first_token = first_token;
  }
  up_params.tokens = operand_of(rows);
  up_params.gemm.token_scales = gpu::ScaleTable(rows);
  launch_layer(plan, up_params, kind_for(up), down, problem, call);

  gpu::gather_rows({{.x = down.out,
                     .rows = sort.rows,
                     .weights = problem.weight_on_input ? View{} : weights,
                     .out = rows_of(problem.out, first, tokens)},
                    problem.routed_scale,
                    rows_of(problem.add, first, tokens)},
                   placement);
}

}  // namespace

void load_kernels(const Device& device, bool all) {
  for (const KernelKind kind : kKernels) {
    if (all || kind.mma != MmaType::kE4m3) gpu::load_kernel(kernel_for(kind), device.shared_bytes);
  }
  gpu::load_kernel(join_kernel(), device.shared_bytes);
  load_pair_tokens_kernel();
}

void run(const GemmPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const Call call(plan, problem, device, context);
  launch(params_for(plan, call.with_quantized_a(problem), 0, call), kind_for(problem), call.placement);
}

void run(const LayerPlan& plan, const MaskedMoeProblem& problem, const Device& device,
         const Context& context) {
  if (problem.x.rows == 0) return;
  const Call call(plan, problem, device, context);
  const GemmProblem up = call.with_quantized_a(plan::up_gemm(problem));
  launch_layer(plan, params_for(plan.up(), up, problem.intermediate(), call), kind_for(up),
               plan::down_gemm(problem, nullptr), problem, call);
}

void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  const Call call(plan, problem, device, context);
  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens)
    run_pass(plan, problem, call, first, std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
}

}  // namespace ng::portable
