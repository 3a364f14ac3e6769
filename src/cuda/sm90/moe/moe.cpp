#include "cuda/sm90/moe/moe.hpp"

#include "cuda/moe/prepare.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/moe/moe_kernel.hpp"
#include "cuda/sm90/moe/pair_kernels.hpp"
#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

gpu::Inputs inputs_from(const MoeProblem& problem, int64_t first_token) {
  const InputScaling& scaling = problem.token_scaling;
  return {.x = from_row(problem.x, first_token),
          .weights = from_row(problem.weights, first_token),
          .ids = from_row(problem.ids, first_token),
          .expert_map = problem.expert_map,
          .token_scale = scaling.static_scale,
          .row_scales = problem.x.format != NG_E4M3 && scaling.static_scale == nullptr && !scaling.per_group,
          .first_token = static_cast<int>(first_token),
          .experts = problem.experts()};
}

// All but the tensor maps, whose boxes depend on the kernel.
void describe_layer(gpu::Layer& layer, const MoeProblem& problem) {
  layer.gate_up_scales = gpu::ScaleTable(problem.gate_up);
  layer.down_scales = gpu::ScaleTable(problem.down);
  layer.hidden_size = problem.hidden();
  layer.gating = gpu::gating_of(problem);
  layer.top_k = {problem.top_k(), static_cast<uint32_t>(ceil_div(int64_t{1} << 31, problem.top_k()))};
  layer.routed_scale = problem.routed_scale;
  layer.add = problem.add;
  layer.out = problem.out;
}

void run_plan(const PairPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  gpu::PairParams params{};
  describe_layer(params, problem);
  params.gate_up_map = gpu::gate_up_tensor_map(problem.gate_up, kStripRows / 2);
  params.down_map = gpu::tensor_map(problem.down, kStripRows);
  params.inputs = inputs_from(problem, 0);
  params.hidden = static_cast<float*>(workspace);
  params.pairs = static_cast<int>(problem.tokens()) * problem.top_k();
  params.column_groups = plan.groups;
  params.handover = plan.handover;
  params.stages = plan.up_stages;
  launch_pair_up(params, problem.down.format, placement);
  params.stages = plan.down_stages;
  launch_pair_down(params, problem.down.format, placement);
}

void place_buffers(gpu::MoeParams& params, const TilePlan& plan, const MoeProblem& problem, void* workspace) {
  const TileWorkspace layout = workspace_for(plan, problem);
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  uint8_t* base = static_cast<uint8_t*>(workspace) + (round_up(address, TileWorkspace::kAlignment) - address);
  params.tokens =
      gpu::group_rows(plan::grouped_rows(1, plan.pass_tokens, params.hidden_size, base + layout.tokens));
  params.expert_table = reinterpret_cast<int*>(base + layout.expert_table);
  params.sorted_pairs = reinterpret_cast<int*>(base + layout.sorted_pairs);
  params.pair_weights = reinterpret_cast<uint32_t*>(base + layout.pair_weights);
  params.counters = reinterpret_cast<int*>(base + layout.counters);
  params.hidden = gpu::group_rows(plan::grouped_rows(1, plan.pass_tokens * params.top_k.count,
                                                     params.gating.channels, base + layout.hidden));
  params.partials = base + layout.partials;
}

MoeKernel kernel_for(const View& weights) {
  if (has_half_groups(weights)) return int4_half_group_moe_kernel();
  return weights.format == NG_INT4 ? int4_moe_kernel() : fp8_moe_kernel();
}

void run_plan(const TilePlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  gpu::PrepareParams prepare{};
  prepare.sort_blocks = plan.sort_blocks;
  gpu::MoeParams& params = prepare.moe;
  describe_layer(params, problem);
  place_buffers(params, plan, problem, workspace);
  params.gate_up_map = gpu::tensor_map(problem.gate_up, kTileColumns / 2, plan.fetch);
  params.down_map = gpu::tensor_map(problem.down, kTileColumns / 2, plan.fetch);
  params.stages = stages_for(plan, problem);
  params.scales_last = problem.down.format == NG_E4M3 &&
                       (scales_vary_by_row(problem.gate_up) || scales_vary_by_row(problem.down));
  params.burst = plan.burst == 2;
  const InputScaling& scaling = problem.token_scaling;
  params.constant_token_scales = problem.x.format == NG_E4M3
                                     ? !scales_vary_along_k(problem.x)
                                     : scaling.static_scale != nullptr || !scaling.per_group;
  params.constant_hidden_scales = problem.hidden_scale != nullptr;
  params.lookahead = plan.lookahead;
  params.partials_in_l2 = plan.in_l2 != 0;

  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens) {
    const auto tokens = static_cast<int>(std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
    prepare.inputs = inputs_from(problem, first);
    params.add = from_row(problem.add, first);
    params.out = from_row(problem.out, first);
    params.schedule = schedule_for(plan, problem, tokens);
    gpu::launch_prepare(prepare, placement);
    gpu::launch(kernel_for(problem.down),
                placement.grid(placement.sms, kBlockThreads, shared_bytes(plan, problem)), placement.stream,
                params);
  }
}

}  // namespace

void load_moe_kernels(const Device& device) {
  gpu::load_prepare_kernel();
  for (const MoeKernel kernel : {fp8_moe_kernel(), int4_moe_kernel(), int4_half_group_moe_kernel()})
    gpu::load_kernel(kernel, device.shared_bytes);
  load_pair_up_kernels(device.shared_bytes);
  load_pair_down_kernels(device.shared_bytes);
}

void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  if (problem.tokens() == 0) return;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  std::visit([&](const auto& kind) { run_plan(kind, problem, placement, context.workspace); }, plan);
}

}  // namespace ng::sm90
