#include "cuda/sm90/moe.hpp"

#include <limits>

#include "cuda/moe/prepare.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/moe_kernel.hpp"
#include "cuda/sm90/pair_kernels.hpp"

namespace ng::sm90 {
namespace {

View from_row(View view, int64_t row) {
  if (view.present())
    view.data = static_cast<char*>(view.data) + row * view.row_stride * element_bytes(view.format);
  return view;
}

gpu::Inputs inputs_from(const MoeProblem& problem, int64_t first_token) {
  return {.x = from_row(problem.x, first_token),
          .weights = from_row(problem.weights, first_token),
          .ids = from_row(problem.ids, first_token),
          .expert_map = problem.expert_map,
          .token_scale = problem.token_scale,
          .first_token = static_cast<int>(first_token),
          .experts = problem.experts()};
}

// All but the tensor maps, whose boxes depend on the kernel.
void describe_layer(gpu::Layer& layer, const MoeProblem& problem) {
  layer.gate_up_scales = problem.gate_up.scales;
  layer.down_scales = problem.down.scales;
  layer.hidden_size = problem.hidden();
  layer.intermediate_size = problem.intermediate();
  layer.top_k = {problem.top_k(), static_cast<uint32_t>(ceil_div(int64_t{1} << 31, problem.top_k()))};
  layer.hidden_scale = problem.hidden_scale;
  layer.activation = problem.activation;
  layer.limit = problem.limit > 0 ? problem.limit : std::numeric_limits<float>::infinity();
  layer.routed_scale = problem.routed_scale;
  layer.add = problem.add;
  layer.out = problem.out;
}

void run(const PairPlan& plan, const MoeProblem& problem, const gpu::Placement& placement, void* workspace) {
  gpu::PairParams params{};
  describe_layer(params, problem);
  params.gate_up_map = gpu::gate_up_tensor_map(problem.gate_up, kStripRows / 2);
  params.down_map = gpu::weight_tensor_map(problem.down, kStripRows);
  params.inputs = inputs_from(problem, 0);
  params.hidden = static_cast<float*>(workspace);
  params.pairs = static_cast<int>(problem.tokens()) * problem.top_k();
  params.column_groups = plan.groups;
  params.handover = plan.handover;
  params.stages = plan.up_stages;
  launch_pair_up(params, placement);
  params.stages = plan.down_stages;
  launch_pair_down(params, placement);
}

void place_buffers(gpu::MoeParams& params, const TileWorkspace& layout, void* workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  uint8_t* base = static_cast<uint8_t*>(workspace) + (round_up(address, TileWorkspace::kAlignment) - address);
  const auto group_rows = [base](size_t data, size_t scales, int columns) {
    const int groups = ceil_div(columns, kScaleBlock);
    return gpu::GroupRows{base + data, reinterpret_cast<float*>(base + scales), groups * kScaleBlock,
                          round_up(groups, kScaleBatch)};
  };
  params.tokens = group_rows(layout.tokens, layout.token_scales, params.hidden_size);
  params.expert_table = reinterpret_cast<int*>(base + layout.expert_table);
  params.sorted_pairs = reinterpret_cast<int*>(base + layout.sorted_pairs);
  params.pair_weights = reinterpret_cast<uint32_t*>(base + layout.pair_weights);
  params.counters = reinterpret_cast<int*>(base + layout.counters);
  params.hidden = group_rows(layout.hidden, layout.hidden_scales, params.intermediate_size);
  params.partials = base + layout.partials;
}

void run(const TilePlan& plan, const MoeProblem& problem, const gpu::Placement& placement, void* workspace) {
  gpu::PrepareParams prepare{};
  prepare.sort_blocks = plan.sort_blocks;
  gpu::MoeParams& params = prepare.moe;
  describe_layer(params, problem);
  place_buffers(params, workspace_for(plan, problem), workspace);
  params.gate_up_map = gpu::weight_tensor_map(problem.gate_up, kTileColumns / 2);
  params.down_map = gpu::weight_tensor_map(problem.down, kTileColumns / 2);
  params.stages = plan.stages;
  params.stage_bytes = stage_bytes(plan.width);
  params.lookahead = plan.lookahead;
  params.partials_in_l2 = plan.in_l2 != 0;

  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens) {
    const auto tokens = static_cast<int>(std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
    prepare.inputs = inputs_from(problem, first);
    params.add = from_row(problem.add, first);
    params.out = from_row(problem.out, first);
    params.schedule = schedule_for(plan, problem, tokens);
    gpu::launch_prepare(prepare, placement);
    launch_moe_kernel(params, placement);
  }
}

}  // namespace

void load_moe_kernels(const Device& device) {
  gpu::load_prepare_kernel();
  load_moe_kernel(device.shared_bytes);
  load_pair_up_kernel(device.shared_bytes);
  load_pair_down_kernel(device.shared_bytes);
}

void run_moe(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  if (problem.tokens() == 0) return;
  const int sms = device.blocks_for(problem.options);
  const gpu::Placement placement{context.stream, sms, sms == device.sms};
  std::visit([&](const auto& kind) { run(kind, problem, placement, context.workspace); }, plan);
}

}  // namespace ng::sm90
