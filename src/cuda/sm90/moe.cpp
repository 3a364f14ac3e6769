#include "cuda/sm90/moe.hpp"

#include <cstdlib>
#include <limits>

#include "core/backend.hpp"
#include "cuda/moe/prepare.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/moe_kernel.hpp"

namespace ng::sm90 {
namespace {

View from_row(View view, int64_t row) {
  if (view.present()) view.data = static_cast<char*>(view.data) + row * view.row_stride * element_bytes(view.format);
  return view;
}

// Everything that is the same in every pass.
gpu::PrepareParams common_params(const MoeProblem& problem, const MoePlan& plan, const Workspace& layout,
                                 void* workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  uint8_t* base = static_cast<uint8_t*>(workspace) + (round_up(address, Workspace::kAlignment) - address);
  const auto group_rows = [base](size_t data, size_t scales, int columns) {
    const int groups = ceil_div(columns, kScaleBlock);
    return gpu::GroupRows{base + data, reinterpret_cast<float*>(base + scales), groups * kScaleBlock,
                          round_up(groups, kScaleBatch)};
  };

  gpu::PrepareParams params{};
  params.expert_map = problem.expert_map;
  params.token_scale = problem.token_scale;
  params.counter_count = layout.counter_count;
  params.sort_blocks = plan.sort_blocks;
  params.prefetch_stages = plan.prefetch;

  gpu::MoeParams& moe = params.moe;
  moe.gate_up_map = gpu::weight_tensor_map(problem.gate_up);
  moe.down_map = gpu::weight_tensor_map(problem.down);
  moe.gate_up_scales = problem.gate_up.scales;
  moe.down_scales = problem.down.scales;
  moe.hidden_size = problem.hidden();
  moe.intermediate_size = problem.intermediate();
  moe.top_k = problem.top_k();
  moe.top_k_reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << 31, problem.top_k()));
  moe.tokens = group_rows(layout.tokens, layout.token_scales, problem.hidden());
  moe.expert_table = reinterpret_cast<int*>(base + layout.expert_table);
  moe.sorted_pairs = reinterpret_cast<int*>(base + layout.sorted_pairs);
  moe.pair_weights = reinterpret_cast<uint32_t*>(base + layout.pair_weights);
  moe.counters = reinterpret_cast<int*>(base + layout.counters);
  moe.hidden = group_rows(layout.hidden, layout.hidden_scales, problem.intermediate());
  moe.split_sums = base + layout.split_sums;
  moe.partials = base + layout.partials;
  moe.hidden_scale = problem.hidden_scale;
  moe.activation = problem.activation;
  moe.limit = problem.limit > 0 ? problem.limit : std::numeric_limits<float>::infinity();
  moe.routed_scale = problem.routed_scale;
  moe.stages = plan.stages;
  moe.stage_bytes = stage_bytes(plan.width);
  moe.lookahead = plan.lookahead;
  moe.flags = plan.flags;
#ifdef NG_TRACING
  if (const char* trace = getenv("NG_TRACE_BUFFER")) moe.trace = reinterpret_cast<unsigned long long*>(atoll(trace));
#endif
  return params;
}

}  // namespace

void load_moe_kernels(const Device& device) {
  gpu::load_prepare_kernel();
  load_moe_kernel(device.shared_bytes);
}

void run_moe(const MoeProblem& problem, const MoePlan& plan, const Device& device, const Context& context) {
  if (problem.tokens() == 0) return;
  const Workspace layout = workspace_for(problem, plan);
  require_workspace(context, layout.bytes);
  gpu::PrepareParams params = common_params(problem, plan, layout, context.workspace);
  const int blocks = blocks_for(problem, device);
  params.prefetch_tickets = blocks;

  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens) {
    const auto tokens = static_cast<int>(std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
    params.first_token = first;
    params.x = from_row(problem.x, first);
    params.weights = from_row(problem.weights, first);
    params.ids = from_row(problem.ids, first);
    params.moe.add = from_row(problem.add, first);
    params.moe.out = from_row(problem.out, first);
    params.moe.schedule = schedule_for(problem, plan, tokens);
    gpu::launch_prepare(params, context.stream);
    launch_moe_kernel(params.moe, blocks, context.stream);
  }
}

}  // namespace ng::sm90
