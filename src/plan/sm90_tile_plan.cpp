#include "plan/sm90_tile_plan.hpp"

#include <cmath>
#include <utility>

#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

constexpr int64_t kModestWorkspace = 500'000'000;
constexpr int kSmallSlabBytes = 2 << 20;

int down_n_tiles(const MoeProblem& problem) { return ceil_div(problem.hidden(), kMaxTileN); }

bool has_light_stages(const MoeProblem& problem) { return info_of(problem.down.format).bits < 8; }

bool has_short_k(const MoeProblem& problem) { return problem.intermediate() <= 4 * kTileK; }

bool has_short_tiles(const MoeProblem& problem) { return has_light_stages(problem) && has_short_k(problem); }

// A job has room for one N tile's late scales and bias, and finds its rows' scales once.
bool takes_runs(const MoeProblem& problem) {
  const Weights& down = problem.down;
  const bool has_plain_scales = is_group_scaled(down.format)
                                    ? down.scales.block_rows == 1
                                    : !problem.weight_only() && !has_late_scales(problem);
  return has_plain_scales && !problem.down_bias.present() &&
         !(down.global_scales && down.global_scales->row_stride != 0);
}

int stage_pairs(const TilePlan& plan, const MoeProblem& problem) {
  return stages_for(plan, problem).stage_bytes / kExpertOutputBytes >= kMaxStagePairs ? kMaxStagePairs
                                                                                      : kMaxStagePairs / 2;
}

// Rows for each expert, were the routing uniform. This steers speed, never a result.
double expected_rows(const MoeProblem& problem, int tokens) {
  if (problem.options.expected_rows > 0) {
    return problem.options.expected_rows * static_cast<double>(tokens) /
           static_cast<double>(std::max<int64_t>(problem.tokens(), 1));
  }
  return static_cast<double>(tokens) * (problem.top_k() - problem.shared_experts()) /
         static_cast<double>(problem.global_experts());
}

// Of the pairs that are likely to have an expert here, with a margin.
double live_share(const MoeProblem& problem) {
  const int shared = problem.shared_experts();
  return std::min(
      (1.15 * expected_rows(problem, 1) * (problem.experts() - shared) + shared) / problem.top_k(), 1.0);
}

// N tiles of expert outputs that exist at once.
int places_of(const TilePlan& plan, const MoeProblem& problem) {
  return std::min(plan.ring * plan.slab, down_n_tiles(problem));
}

bool fits(TilePlan plan, int tile_m, int stages, const MoeProblem& problem, const Device& device) {
  plan.tile_m = tile_m;
  plan.stages = stages;
  return shared_bytes(plan, problem) <= device.shared_bytes;
}

// Tall enough for an expert that every token picks. But 16-bit tokens take the room of weights, so their
// tiles are only as tall as the rows that are likely to come, or as leaves enough stages.
int height_for(const TilePlan& plan, const MoeProblem& problem, const Device& device) {
  constexpr int kEnoughStages = 6;
  if (!problem.weight_only())
    return plan.pass_tokens <= kSmallTileM ? round_up(plan.pass_tokens, kStepM) : plan.kernel->max_tile_m();
  const double rows = expected_rows(problem, plan.pass_tokens), likely = rows + 2.75 * std::sqrt(rows);
  int height = kStepM;
  for (const int taller : plan.kernel->tile_m) {
    const int stages = height < likely ? kMinStages : std::min(kEnoughStages, plan.kernel->stages);
    if (taller > height && height < plan.pass_tokens && fits(plan, taller, stages, problem, device))
      height = taller;
  }
  return height;
}

// Narrow slabs keep the expert outputs in L2 until they are combined, but each slab reads the hidden
// activations again. Where both do not fit, slabs are as wide as a modest workspace allows.
void choose_slabs(TilePlan& plan, const MoeProblem& problem, const Device& device) {
  const int64_t pairs = int64_t{plan.pass_tokens} * problem.top_k();
  const int64_t n_tiles = down_n_tiles(problem);
  const int64_t n_tile_bytes = pairs * kExpertOutputBytes;
  const int size = problem.weight_only() ? 2 : 1;
  const int64_t hidden_bytes = pairs * problem.intermediate() * size;
  const auto fit_l2 = [&](int slab) {
    return slab * n_tile_bytes + hidden_bytes * 5 / 4 <= int64_t{device.l2_bytes} * 3 / 5;
  };
  choose(plan.in_l2, fit_l2(1) ? 1 : 0);

  const int64_t rows_bytes = hidden_bytes + int64_t{plan.pass_tokens} * problem.hidden() * size;
  int64_t widest = std::max<int64_t>((kModestWorkspace - rows_bytes) / n_tile_bytes, 4);
  // 16-bit tokens can leave no room for all the outputs within the promised workspace.
  const bool cramped =
      problem.weight_only() && rows_bytes + n_tiles * n_tile_bytes > problem.workspace_limit() * 31 / 32;
  if (cramped) widest = std::min(widest, ceil_div(n_tiles, 6));
  // Short tiles of 4-bit weights go by too quickly to hide a combine, which then only holds them up.
  if (plan.in_l2 != 0 && !has_short_tiles(problem)) {
    // Nothing hides the last slab's combine, so all but the smallest batches have several slabs.
    const int small = kSmallSlabBytes * (has_light_stages(problem) ? 4 : 1);
    const int64_t slab_bytes =
        std::clamp<int64_t>(n_tiles * n_tile_bytes / 4, small, std::max(device.l2_bytes / 6, small));
    // Short tiles gain more from sharing a ticket than from a narrow slab.
    const bool has_room_for_run = takes_runs(problem) && has_short_k(problem) && fit_l2(2);
    widest = std::max<int64_t>(slab_bytes / n_tile_bytes, has_room_for_run ? 2 : 1);
  }
  choose(plan.slab, even_part(n_tiles, widest));
  plan.slab = std::min(plan.slab, down_n_tiles(problem));
  // A second wide slab pays where down is busy with maths, and so has bandwidth to spare for a combine.
  choose(plan.ring, plan.in_l2 != 0 ? 4 : cramped || hidden_bytes > n_tile_bytes ? 2 : 1);
  plan.ring = std::min(plan.ring, ceil_div(down_n_tiles(problem), plan.slab));
}

// As wide as lets two slabs of the likely live pairs fit the ring, and at most half of H.
int sparse_slab_for(const TilePlan& plan, const MoeProblem& problem) {
  constexpr double kUnannouncedShare = 0.25;  // ids may be dead with no sign of it in the shapes
  const double share = live_share(problem) < 1.0 ? live_share(problem) : kUnannouncedShare;
  const double widest =
      std::min<double>(places_of(plan, problem) / share / 2, ceil_div(down_n_tiles(problem), 2));
  const int slab = even_part(down_n_tiles(problem), static_cast<int64_t>(widest));
  return plan.in_l2 == 0 && slab > plan.slab ? slab : 0;
}

// A down ticket should be worth about eight K tiles, but each CTA should get several. With few rows, FP8
// tiles wait for memory anyway.
int run_for(const TilePlan& plan, const MoeProblem& problem, int ctas) {
  if (!takes_runs(problem) || !has_short_k(problem)) return 1;
  const int64_t tiles =
      std::min(plan.pass_tokens * problem.top_k(), problem.experts()) * int64_t{down_n_tiles(problem)};
  const int64_t wanted = std::min<int64_t>(ceil_div(8 * kTileK, problem.intermediate()), tiles / (4 * ctas));
  const int run = static_cast<int>(std::clamp<int64_t>(wanted, 1, 4));
  if (has_light_stages(problem)) return run;
  return expected_rows(problem, plan.pass_tokens) < kStepM ? 1 : even_part(plan.slab, run);
}

// Each ticket holds up its CTA, but each CTA should get several.
int combine_run_for(const TilePlan& plan, const MoeProblem& problem, int ctas, int most) {
  const int lists =
      ceil_div(plan.pass_tokens * problem.top_k(), plan.combine_stages * stage_pairs(plan, problem));
  const int64_t wanted = int64_t{lists} * plan.slab / (3 * ctas);
  return plan.in_l2 != 0 ? 1 : even_part(plan.slab, std::min<int64_t>(wanted, most));
}

// Chooses the open fields for passes of plan.pass_tokens.
TilePlan fill(TilePlan plan, const MoeProblem& problem, const Device& device) {
  const int tokens = plan.pass_tokens;
  const int pairs = tokens * problem.top_k();
  const int ctas = device.ctas_for(problem.options);

  choose(plan.tile_m, height_for(plan, problem, device));
  if (plan.stages == plan::kOpen) {
    plan.stages = plan.kernel->stages;
    while (plan.stages > kMinStages && shared_bytes(plan, problem) > device.shared_bytes) --plan.stages;
  }
  choose(plan.count_first, pairs >= 16384 ? 1 : 0);
  choose(plan.sort_ctas, std::clamp(pairs / 2048, 1, std::min(ctas, 32)));
  choose_slabs(plan, problem, device);
  choose(plan.sparse_slab, sparse_slab_for(plan, problem));
  plan.sparse_slab =
      plan.slab < down_n_tiles(problem) ? std::min(plan.sparse_slab, down_n_tiles(problem)) : 0;
  choose(plan.run, run_for(plan, problem, ctas));

  // Work in flight hides latency but takes room in L2, which a slab of large tiles leaves little of.
  const int64_t slab_pairs = int64_t{pairs} * plan.slab;
  const bool crowded =
      plan.in_l2 != 0 && !has_short_tiles(problem) && 5 * slab_pairs * kExpertOutputBytes > device.l2_bytes;
  choose(plan.delay, crowded ? ctas * 2 / 3 : 2 * ctas);
  choose(plan.spread, 1 << 14);
  const bool light = has_light_stages(problem);
  const double rows = expected_rows(problem, tokens);
  choose(plan.lookahead, crowded ? 0 : rows > 1.5 * kSmallTileM ? 4 : light && rows <= kStepM ? 10 : 2);
  // Memory serves 128 bytes of a row 5% slower than 256. But the second half must then wait in L2 for its
  // stage, and where a slab is passing through, it is often evicted first. Loading two stages together also
  // spares it.
  choose(plan.fetch, !light && plan.in_l2 != 0 && rows > 1.5 * kStepM ? 128 : 256);
  // From an average of half a row, enough of the first experts are read. Light stages gain nothing.
  choose(plan.prefetch, !light && rows >= 0.5 ? (device.l2_bytes >> 20) * 2 / 5 : 0);
  choose(plan.burst, !light && rows < 0.75 * kSmallTileM ? 2 : 1);
  choose(plan.combine_stages,
         static_cast<int>(std::clamp<int64_t>(ceil_div(slab_pairs, stage_pairs(plan, problem) * ctas * 2 / 3),
                                              1, kMaxCombineStages)));
  choose(plan.combine_run, combine_run_for(plan, problem, ctas, 5));
  return plan;
}

bool fits_workspace(const TilePlan& plan, const MoeProblem& problem) {
  return problem.tokens() == 0 ||
         static_cast<int64_t>(workspace_bytes(plan, problem)) <= problem.workspace_limit();
}

}  // namespace

// Takes the tokens in as few passes as the workspace allows, unless the plan asks for more.
TilePlan complete(const TilePlan& forced, const MoeProblem& problem, const Device& device) {
  const Kernel* kernel = find_kernel(kind_for(problem), Family::kMoe);
  require(kernel != nullptr, "down has format ", info_of(problem.down.format).name,
          ", for which Hopper has no MoE kernel");
  const int64_t tokens = std::max<int64_t>(problem.tokens(), 1);
  int64_t most = std::min<int64_t>(tokens, kMaxPassPairs / problem.top_k());
  if (forced.pass_tokens != plan::kOpen) most = std::min<int64_t>(most, forced.pass_tokens);
  while (true) {
    TilePlan open = forced;
    open.kernel = kernel;
    // Wider slabs would replace these.
    if (std::max({open.slab, open.ring, open.combine_run}) != plan::kOpen) choose(open.sparse_slab, 0);
    open.pass_tokens = even_part(tokens, most);
    TilePlan plan = fill(open, problem, device);
    // Another pass reads the weights again, while one slab at a time is slow only if many pairs are live
    // after all.
    if (live_share(problem) < 0.5 && !fits_workspace(plan, problem)) {
      choose(open.ring, 1);
      plan = fill(open, problem, device);
    }
    if (plan.pass_tokens == 1 || fits_workspace(plan, problem)) return plan;
    most = int64_t{plan.pass_tokens} * 7 / 8;
  }
}

const char* obstacle(const TilePlan& plan, const MoeProblem& problem, const Device& device) {
  if (std::ranges::count(plan.kernel->tile_m, plan.tile_m) == 0)
    return "tile_m must be 16, 32, 48, 64, or a taller one that its kernel has";
  if (!std::has_single_bit(static_cast<unsigned>(plan.fetch))) return "fetch must be 64, 128 or 256";
  if (plan.run > 1 && !takes_runs(problem))
    return "run must be 1, unless down has no bias, and has FP8 blocks or group scales for each row";
  if (plan.sparse_slab != 0 && plan.sparse_slab <= plan.slab) return "sparse_slab must be 0, or above slab";
  if (plan.burst == 3 || plan.burst >= plan.stages) return "burst must be 1, 2 or 4, and below the stages";
  if (shared_bytes(plan, problem) > device.shared_bytes) {
    return "its stages must fit this GPU's shared memory";
  }
  return fits_workspace(plan, problem) ? nullptr : "one token must fit the workspace limit";
}

std::optional<TilePlan> sparse_plan(const TilePlan& plan, const MoeProblem& problem, int ctas) {
  if (plan.sparse_slab == 0) return std::nullopt;
  TilePlan sparse = plan;
  sparse.slab = plan.sparse_slab;
  sparse.ring = std::min(2, ceil_div(down_n_tiles(problem), sparse.slab));
  sparse.combine_run = combine_run_for(sparse, problem, ctas, 16);
  return sparse;
}

int most_live_pairs(const TilePlan& sparse, const TilePlan& plan, const MoeProblem& problem) {
  return static_cast<int>(int64_t{plan.pass_tokens} * problem.top_k() * places_of(plan, problem) /
                          places_of(sparse, problem));
}

StageLayout stages_for(const TilePlan& plan, const MoeProblem& problem) {
  const KernelKind kind = plan.kernel->kind();
  Pitches pitches;
  for (const Experts* experts : {static_cast<const Experts*>(&problem), problem.shared}) {
    if (experts != nullptr) pitches.hold(experts->gate_up, kind, false).hold(experts->down, kind, false);
  }
  return stage_layout(kMoeControlBytes, plan.stages, problem.down, kind, pitches, plan.tile_m, kMaxTileN,
                      true);
}

int first_bias(const TilePlan& plan, const MoeProblem& problem) {
  return stages_for(plan, problem).end + 2 * (problem.experts() + 1) * 4;
}

int shared_bytes(const TilePlan& plan, const MoeProblem& problem) {
  const bool biased = problem.gate_up_bias.present() || problem.down_bias.present();
  return first_bias(plan, problem) + (biased ? kMoeJobs * kMaxTileN * 4 : 0);
}

MoeSchedule schedule_for(const TilePlan& plan, const MoeProblem& problem, int tokens) {
  const int stage_tokens = stage_pairs(plan, problem) / problem.top_k();
  const int run_combines = ceil_div(tokens, plan.combine_stages * stage_tokens);
  const int combine_runs = ceil_div(plan.slab, plan.combine_run);
  return {
      .tokens = tokens,
      .experts = problem.experts(),
      .lead_expert = problem.shared != nullptr ? problem.experts() - 1 : 0,
      .row_tiling = RowTiling::of(plan.tile_m),
      .up_n_tiles = Divisor::of(ceil_div(problem.intermediate(), kHalfN)),
      .up_k_tiles = ceil_div(problem.hidden(), kTileK),
      .down_n_tiles = down_n_tiles(problem),
      .slabs = ceil_div(down_n_tiles(problem), plan.slab),
      .slab_n_tiles = Divisor::of(plan.slab),
      .run = plan.run,
      .slab_runs = Divisor::of(ceil_div(plan.slab, plan.run)),
      .last_slab_runs = Divisor::of((down_n_tiles(problem) - 1) % plan.slab / plan.run + 1),
      .ring = Divisor::of(plan.ring),
      .combine_delay = plan.delay,
      // The schedule multiplies a ticket among the mixed ones by the combines, in 32 bits.
      .combine_spread = int64_t{run_combines} * combine_runs > (1 << 14) ? 0 : std::min(plan.spread, 1 << 16),
      .stage_tokens = Divisor::of(stage_tokens),
      .combine_stages = plan.combine_stages,
      .combine_run = plan.combine_run,
      .slab_combine_runs = Divisor::of(combine_runs),
      .run_combines = Divisor::of(run_combines)};
}

View padded_rows(const MoeProblem& problem, int64_t rows, int cols, void* memory) {
  if (!problem.weight_only()) return plan::grouped_rows(1, rows, cols, memory);
  const int64_t stride = round_up(cols, kTileK);
  return {memory, NG_BFLOAT16, 1, rows, cols, rows * stride, stride};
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
  workspace.share_counts = take(int64_t{plan.count_first} * plan.sort_ctas * problem.experts() * 4);
  workspace.expert_table = take(int64_t{problem.experts() + 1} * 8);
  workspace.sorted_pairs = take(pairs * 8);
  // For the smallest tickets, since the size of a stage may depend on where the scales lie.
  const int64_t most_lists = ceil_div(tokens, kMaxStagePairs / 2 / problem.top_k());
  workspace.live_pairs = take(most_lists * int64_t{sizeof(LivePairs)});
  const auto take_rows = [&](int64_t rows, int cols) {
    return take(static_cast<int64_t>(plan::hidden_bytes(padded_rows(problem, rows, cols, nullptr))));
  };
  workspace.tokens = take_rows(problem.has_tokens_by_pair() ? pairs : tokens, problem.hidden());
  workspace.hidden = take_rows(pairs, problem.intermediate());
  workspace.expert_outputs = take(places_of(plan, problem) * pairs * kExpertOutputBytes);
  workspace.bytes = end + TileWorkspace::kAlignment;
  return workspace;
}

}  // namespace ng::sm90
