#include "cuda/portable/run.hpp"

#include "cuda/portable/kernels.hpp"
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

// problem.a is e4m3.
Params params_for(const GemmPlan& plan, const GemmProblem& problem, bool gated, const Call& call) {
  Params params{};
  params.schedule = schedule_for(plan, problem, gated);
  params.layout = layout_for(problem, plan.tile_m, plan.stages);
  params.grouping = problem.grouping;
  params.groups = problem.groups;
  params.tokens = operand_of(problem.a);
  params.weights = operand_of(problem.b);
  params.gemm = gpu::Gemm(problem.a, problem.b, problem.bias);
  params.out = problem.out;
  params.out_is_aligned = has_vector_rows(problem.out);
  if (plan.split_k > 1) params.parts = reinterpret_cast<float*>(call.memory + call.workspace.parts);
  params.part_row_stride = part_columns(problem, gated);
  params.part_stride = problem.a.groups * problem.a.rows * params.part_row_stride;
  return params;
}

// The planner has refused a format that is not in the table.
template <size_t kRow = 0>
Kernel kernel_for(WeightFormat format) {
  if constexpr (kRow + 1 < kKernels.size()) {
    if (format != kKernels[kRow]) return kernel_for<kRow + 1>(format);
  }
  return compiled<kKernels[kRow]>();
}

void launch(const Params& params, const Weights& weights, const gpu::Placement& placement) {
  const GemmSchedule& schedule = params.schedule;
  const auto run = [&](Kernel kernel, int threads, int parts) {
    const int64_t units =
        is_counted(params.grouping) ? placement.sms : int64_t{schedule.dense_tiles()} * parts;
    gpu::launch(
        kernel,
        placement.grid(static_cast<int>(std::min<int64_t>(units, placement.sms)), threads, params.layout.end),
        placement.stream, params);
  };
  run(kernel_for(weights.format), kConsumerThreads + kProducerThreads, schedule.split_k.value);
  if (params.parts != nullptr) run(join_kernel(), kConsumerThreads, 1);
}

// `up_params` needs only to be told where its activations go.
void launch_layer(const LayerPlan& plan, Params up_params, GemmProblem down, const Experts& experts,
                  const Call& call) {
  void* hidden = call.memory + call.workspace.hidden;
  down.a = plan::grouped_rows(down.a.groups, down.a.rows, down.a.cols, hidden);
  up_params.gemm.gate(experts, down.a);
  launch(up_params, experts.gate_up, call.placement);
  launch(params_for(plan.down(), down, false, call), experts.down, call.placement);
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
  GemmProblem source = up;
  source.a = in_place ? problem.x : rows_of(problem.x, first, tokens);
  Params up_params = params_for(plan.up(), up, true, call);
  const View quantized = call.with_quantized_a(source).a;
  up_params.tokens = operand_of(quantized);
  up_params.gemm.token_scales = gpu::ScaleTable(quantized);
  up_params.row_tokens = static_cast<const int*>(sort.row_tokens.data);
  up_params.first_token = in_place ? static_cast<int>(first) : 0;
  down.out.data = call.memory + workspace.expert_outputs;
  launch_layer(plan, up_params, down, problem, call);

  gpu::gather_rows({{.x = down.out,
                     .rows = sort.rows,
                     .weights = rows_of(problem.weights, first, tokens),
                     .out = rows_of(problem.out, first, tokens)},
                    problem.routed_scale,
                    rows_of(problem.add, first, tokens)},
                   placement);
}

}  // namespace

void load_kernels(const Device& device) {
  for (const WeightFormat format : kKernels) gpu::load_kernel(kernel_for(format), device.shared_bytes);
  gpu::load_kernel(join_kernel(), device.shared_bytes);
}

void run(const GemmPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const Call call(plan, problem, device, context);
  launch(params_for(plan, call.with_quantized_a(problem), false, call), problem.b, call.placement);
}

void run(const LayerPlan& plan, const MaskedMoeProblem& problem, const Device& device,
         const Context& context) {
  if (problem.x.rows == 0) return;
  const Call call(plan, problem, device, context);
  launch_layer(plan, params_for(plan.up(), call.with_quantized_a(plan::up_gemm(problem)), true, call),
               plan::down_gemm(problem, nullptr), problem, call);
}

void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  const Call call(plan, problem, device, context);
  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens)
    run_pass(plan, problem, call, first, std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
}

}  // namespace ng::portable
