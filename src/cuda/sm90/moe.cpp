// Launching an MoE layer: the prepare and MoE kernels, for each pass over the tokens.
#include "cuda/moe/prepare.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/decode/run.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/run.hpp"
#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

gpu::WeightMaps maps_of(const Experts& experts, const TilePlan& plan) {
  return {gpu::tensor_map(experts.gate_up, kHalfN, plan.fetch, experts.channel_step()),
          gpu::tensor_map(experts.down, kHalfN, plan.fetch)};
}

// Whether the tiles can gather from x itself, whose rows they address in 32 bits. The workspace has room for
// a copy either way, so that its size depends on no stride.
bool reads_tokens_in_place(const TilePlan& plan, const MoeProblem& problem) {
  const View& x = problem.x;
  return x.dtype == NG_E4M3 && x.cols % kTileK == 0 && x.scales.block_rows == 1 &&
         x.row_stride <= INT32_MAX / plan.pass_tokens && !problem.has_tokens_by_pair() &&
         !takes_fragment_order(plan.kernel->kind(), Family::kMoe);
}

// With the scales of those rows too.
View tokens_from(const View& x, int64_t first) {
  View tokens = from_row(x, first);
  tokens.scales.data = x.scales.floats() + first * x.scales.row_stride;
  return tokens;
}

void describe_hidden_boxes(gpu::MoeParams& params, View hidden, int tile_m) {
  params.tile_m = tile_m;
  if (tile_m <= kSmallTileM) return;
  hidden.cols = round_up(hidden.cols, kTileK);  // a K tile's values may be in another order
  params.full_hidden_map = gpu::tensor_map(hidden, std::min(tile_m, kFullTileM));
  if (tile_m > kFullTileM) params.tallest_hidden_map = gpu::tensor_map(hidden, tile_m);
}

void describe_layer(gpu::MoeParams& layer, const MoeProblem& problem, const View& tokens,
                    const View& hidden) {
  layer.top_k = Divisor::of(problem.top_k());
  layer.routed_scale = problem.routed_scale;
  layer.shared_id = problem.shared != nullptr ? problem.experts() - 1 : -1;
  layer.up = gpu::Gemm(tokens, problem.gate_up, problem.gate_up_bias);
  layer.up.gate(problem, hidden);
  layer.down = gpu::Gemm(hidden, problem.down, problem.down_bias);
  layer.up_straddles = straddles_fetches(problem.gate_up);
  layer.down_straddles = straddles_fetches(problem.down);
  layer.add = problem.add;
  layer.out = problem.out;
}

void run_plan(const TilePlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  const TileWorkspace layout = workspace_for(plan, problem);
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  uint8_t* base = static_cast<uint8_t*>(workspace) + (round_up(address, TileWorkspace::kAlignment) - address);
  const int token_rows = problem.has_tokens_by_pair() ? problem.top_k() : 1;
  const View tokens =
      padded_rows(problem, plan.pass_tokens * token_rows, problem.hidden(), base + layout.tokens);
  const View hidden =
      padded_rows(problem, plan.pass_tokens * problem.top_k(), problem.intermediate(), base + layout.hidden);

  gpu::PrepareParams prepare{};
  prepare.sort_ctas = plan.sort_ctas;
  if (plan.count_first != 0) prepare.share_counts = reinterpret_cast<int*>(base + layout.share_counts);
  prepare.writes_tokens = !reads_tokens_in_place(plan, problem);
  prepare.by_pair = problem.has_tokens_by_pair();
  prepare.in_fragment_order = takes_fragment_order(plan.kernel->kind(), Family::kMoe);
  prepare.weight_only = problem.weight_only();
  gpu::MoeParams params{};
  describe_layer(params, problem, tokens, hidden);
  describe_hidden_boxes(params, hidden, plan.tile_m);
  Experts routed = problem;
  routed.gate_up.groups = routed.down.groups = problem.experts() - problem.shared_experts();
  params.maps = maps_of(routed, plan);
  params.tokens = gpu::GroupRows(tokens);
  params.pairs_in_token_row = Divisor::of(problem.top_k() / token_rows);
  params.expert_table = reinterpret_cast<int*>(base + layout.expert_table);
  params.sorted_pairs = reinterpret_cast<gpu::SortedPair*>(base + layout.sorted_pairs);
  params.live_pairs = reinterpret_cast<LivePairs*>(base + layout.live_pairs);
  params.counters = reinterpret_cast<int*>(base + layout.counters);
  params.expert_outputs = base + layout.expert_outputs;
  params.stages = stages_for(plan, problem);
  params.up.epilogue.late_weight_scales = params.down.epilogue.late_weight_scales = has_late_scales(problem);
  if (problem.weight_only()) {
    params.up.set_late_scales_apart(problem.gate_up);
    params.down.set_late_scales_apart(problem.down);
  }
  params.has_late_step = params.up.epilogue.late_weight_scales || params.down.epilogue.late_weight_scales ||
                         problem.gate_up_bias.present() || problem.down_bias.present();
  params.first_bias = first_bias(plan, problem);
  params.burst = plan.burst;
  const InputScaling& scaling = problem.token_scaling;
  params.constant_token_scales = problem.x.dtype == NG_E4M3
                                     ? !scales_vary_along_k(problem.x)
                                     : scaling.static_scale.present() || !scaling.per_group;
  params.constant_hidden_scales = problem.hidden_scale.present();
  params.first_weights = gpu::first_bytes_of(routed.gate_up, plan.prefetch << 20);
  params.lookahead = plan.lookahead;
  params.outputs_policy = plan.in_l2 != 0 ? ptx::L2Policy::kEvictLast : ptx::L2Policy::kNormal;
  if (problem.shared != nullptr) {
    params.shared_maps = maps_of(*problem.shared, plan);
    params.shared_up = params.up;
    params.shared_up.weight_scales = gpu::ScaleTable(problem.shared->gate_up);
    params.shared_down = params.down;
    params.shared_down.weight_scales = gpu::ScaleTable(problem.shared->down);
  }

  const std::optional<TilePlan> sparse = sparse_plan(plan, problem, placement.sms);
  params.most_sparse_pairs = sparse ? most_live_pairs(*sparse, plan, problem) : -1;
  const gpu::Grid grid = placement.grid(placement.sms, kCtaThreads, shared_bytes(plan, problem));
  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens) {
    prepare.inputs = gpu::Inputs::of(problem, first);
    if (!prepare.writes_tokens) {
      const View given = tokens_from(problem.x, first);
      params.tokens = gpu::GroupRows(given);
      params.up.token_scales = params.shared_up.token_scales = gpu::ScaleTable(given);
    }
    params.add = from_row(problem.add, first);
    params.out = from_row(problem.out, first);
    const auto count = static_cast<int>(std::min<int64_t>(plan.pass_tokens, problem.tokens() - first));
    params.schedule = schedule_for(plan, problem, count);
    if (sparse) params.sparse_schedule = schedule_for(*sparse, problem, count);
    prepare.moe = gpu::PreparedPass::of(params);
    gpu::launch_prepare(prepare, placement);
    gpu::launch(functions_of(*plan.kernel).main, grid, placement.stream, &params);
  }
}

}  // namespace

void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  if (problem.tokens() == 0) return;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  std::visit([&](const auto& kind) { run_plan(kind, problem, placement, context.workspace); }, plan);
}

}  // namespace ng::sm90
