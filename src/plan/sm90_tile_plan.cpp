#include "plan/sm90_tile_plan.hpp"

#include <utility>

#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

constexpr int64_t kModestWorkspace = 500'000'000;
constexpr int kSmallSlabBytes = 2 << 20;

int down_columns(const MoeProblem& problem) { return ceil_div(problem.hidden(), kTileColumns); }

int stage_pairs(const TilePlan& plan, const MoeProblem& problem) {
  return stages_for(plan, problem).stage_bytes / kPartialBytes >= kMaxStagePairs ? kMaxStagePairs
                                                                                 : kMaxStagePairs / 2;
}

// Rows for each expert, were the routing uniform. This steers speed, never a result.
double expected_rows(const MoeProblem& problem, int tokens) {
  if (problem.options.expected_rows > 0) {
    return problem.options.expected_rows * static_cast<double>(tokens) /
           static_cast<double>(std::max<int64_t>(problem.tokens(), 1));
  }
  return static_cast<double>(tokens) * problem.top_k() / static_cast<double>(problem.global_experts());
}

// Narrow slabs keep the expert outputs in L2 until they are combined, but each slab reads the hidden
// activations again. Where both do not fit, slabs are as wide as a modest workspace allows.
void choose_slabs(TilePlan& plan, const MoeProblem& problem, const Device& device) {
  const int64_t pairs = int64_t{plan.pass_tokens} * problem.top_k();
  const int64_t columns = down_columns(problem);
  const int64_t column_bytes = pairs * kPartialBytes;
  const int64_t hidden_bytes = pairs * problem.intermediate();
  choose(plan.in_l2, column_bytes + hidden_bytes * 5 / 4 <= int64_t{device.l2_bytes} * 3 / 5 ? 1 : 0);

  int64_t widest = std::max<int64_t>(
      (kModestWorkspace - hidden_bytes - int64_t{plan.pass_tokens} * problem.hidden()) / column_bytes, 4);
  if (plan.in_l2 != 0) {
    // Nothing hides the last slab's combine, so all but the smallest batches have several slabs.
    // int4 tiles go by too quickly to hide a combine as well, so they have fewer slabs.
    const int small = kSmallSlabBytes * (problem.down.format == NG_INT4 ? 4 : 1);
    const int64_t slab_bytes =
        std::clamp<int64_t>(columns * column_bytes / 4, small, std::max(device.l2_bytes / 6, small));
    widest = std::max<int64_t>(slab_bytes / column_bytes, 1);
  }
  choose(plan.slab, static_cast<int>(ceil_div(columns, ceil_div(columns, widest))));
  plan.slab = std::min(plan.slab, down_columns(problem));
  // A second wide slab pays where down is busy with maths, and so has bandwidth to spare for a combine.
  choose(plan.ring, plan.in_l2 != 0 ? 4 : hidden_bytes > column_bytes ? 2 : 1);
  plan.ring = std::min(plan.ring, ceil_div(down_columns(problem), plan.slab));
}

// Chooses the open fields for passes of plan.pass_tokens.
TilePlan fill(TilePlan plan, const MoeProblem& problem, const Device& device) {
  const int tokens = plan.pass_tokens;
  const int pairs = tokens * problem.top_k();
  const int blocks = device.blocks_for(problem.options);

  // Wide enough for an expert that every token picks.
  choose(plan.width, tokens <= kNarrowWidth ? round_up(tokens, kRowStep) : widest_tile(problem.down));
  if (plan.stages == plan::kOpen) {
    plan.stages = problem.down.format == NG_INT4 ? 8 : 4;
    while (plan.stages > kMinStages && shared_bytes(plan, problem) > device.shared_bytes) --plan.stages;
  }
  choose(plan.sort_blocks, std::clamp(pairs / 2048, 1, std::min(blocks, 32)));
  choose_slabs(plan, problem, device);

  // Work in flight hides latency but takes room in L2, which a slab of large tiles leaves little of.
  const int64_t slab_pairs = int64_t{pairs} * plan.slab;
  const bool crowded = plan.in_l2 != 0 && 5 * slab_pairs * kPartialBytes > device.l2_bytes;
  choose(plan.delay, crowded ? blocks * 2 / 3 : 2 * blocks);
  choose(plan.spread, 1 << 14);
  const bool fp8 = problem.down.format == NG_E4M3;
  const double rows = expected_rows(problem, tokens);
  choose(plan.lookahead, crowded ? 0 : rows > 1.5 * kNarrowWidth ? 4 : !fp8 && rows <= kRowStep ? 10 : 2);
  // Memory serves 128 bytes of a row 5% slower than 256. But the second half must then wait in L2 for its
  // stage, and where a slab is passing through, it is often evicted first. Loading two stages together also
  // spares it.
  choose(plan.fetch, fp8 && plan.in_l2 != 0 && rows > 1.5 * kRowStep ? 128 : 256);
  choose(plan.burst, rows < 0.75 * kNarrowWidth ? 2 : 1);
  choose(plan.combine_stages,
         static_cast<int>(std::clamp<int64_t>(
             ceil_div(slab_pairs, stage_pairs(plan, problem) * blocks * 2 / 3), 1, kMaxCombineStages)));
  return plan;
}

bool fits_workspace(const TilePlan& plan, const MoeProblem& problem) {
  return problem.tokens() == 0 ||
         static_cast<int64_t>(workspace_bytes(plan, problem)) <= problem.workspace_limit();
}

}  // namespace

// Takes the tokens in as few passes as the workspace allows, unless the plan asks for more.
TilePlan complete(const TilePlan& forced, const MoeProblem& problem, const Device& device) {
  const int64_t tokens = std::max<int64_t>(problem.tokens(), 1);
  int64_t most = std::min<int64_t>(tokens, kMaxPassPairs / problem.top_k());
  if (forced.pass_tokens != plan::kOpen) most = std::min<int64_t>(most, forced.pass_tokens);
  while (true) {
    TilePlan plan = forced;
    plan.pass_tokens = static_cast<int>(ceil_div(tokens, ceil_div(tokens, most)));
    plan = fill(plan, problem, device);
    if (plan.pass_tokens == 1 || fits_workspace(plan, problem)) return plan;
    most = int64_t{plan.pass_tokens} * 7 / 8;
  }
}

const char* obstacle(const TilePlan& plan, const MoeProblem& problem, const Device& device) {
  if (plan.width != widest_tile(problem.down) && (plan.width > kNarrowWidth || plan.width % kRowStep != 0)) {
    return "width must be 16, 32, 48, 64, or 144 for FP8 and 128 for int4";
  }
  if (plan.fetch % 128 != 0) return "fetch must be 128 or 256";
  if (shared_bytes(plan, problem) > device.shared_bytes) {
    return "its stages must fit this GPU's shared memory";
  }
  return fits_workspace(plan, problem) ? nullptr : "one token must fit the workspace limit";
}

StageLayout stages_for(const TilePlan& plan, const MoeProblem& problem) {
  return stage_layout(kControlBytes, plan.stages, problem.down, kTileColumns, plan.width,
                      activation_bytes(plan.width));
}

int shared_bytes(const TilePlan& plan, const MoeProblem& problem) {
  return stages_for(plan, problem).end + 2 * (problem.experts() + 1) * 4;
}

MoeSchedule schedule_for(const TilePlan& plan, const MoeProblem& problem, int tokens) {
  const int stage_tokens = stage_pairs(plan, problem) / problem.top_k();
  const int column_combines = ceil_div(tokens, plan.combine_stages * stage_tokens);
  return {
      .tokens = tokens,
      .experts = problem.experts(),
      .width = plan.width,
      .up_columns = ceil_div(problem.intermediate(), kScaleBlock),
      .up_k_blocks = ceil_div(problem.hidden(), kScaleBlock),
      .down_columns = down_columns(problem),
      .slab_columns = plan.slab,
      .slabs = ceil_div(down_columns(problem), plan.slab),
      .ring = plan.ring,
      .combine_delay = plan.delay,
      // The schedule multiplies a ticket among the mixed ones by the combines, in 32 bits.
      .combine_spread = int64_t{column_combines} * plan.slab > (1 << 14) ? 0 : std::min(plan.spread, 1 << 16),
      .stage_tokens = stage_tokens,
      .combine_stages = plan.combine_stages,
      .column_combines = column_combines};
}

TileWorkspace workspace_for(const TilePlan& plan, const MoeProblem& problem) {
  const MoeSchedule schedule = schedule_for(plan, problem, plan.pass_tokens);
  const int64_t tokens = plan.pass_tokens;
  const int64_t pairs = tokens * problem.top_k();

  TileWorkspace workspace;
  size_t end = 0;
  const auto take = [&end](int64_t bytes) {
    return std::exchange(end, end + static_cast<size_t>(round_up(bytes, TileWorkspace::kAlignment)));
  };
  workspace.counters = take(int64_t{schedule.counter_count()} * 4);
  workspace.expert_table = take(int64_t{problem.experts() + 1} * 8);
  workspace.sorted_pairs = take(pairs * 4);
  workspace.pair_weights = take(pairs * 4);
  const auto take_rows = [&take](int64_t rows, int cols) {
    return take(static_cast<int64_t>(plan::quantized_bytes(plan::grouped_rows(1, rows, cols, nullptr), {})));
  };
  workspace.tokens = take_rows(tokens, problem.hidden());
  workspace.hidden = take_rows(pairs, problem.intermediate());
  workspace.partials = take(std::min(plan.ring * plan.slab, schedule.down_columns) * pairs * kPartialBytes);
  workspace.bytes = end + TileWorkspace::kAlignment;
  return workspace;
}

}  // namespace ng::sm90
