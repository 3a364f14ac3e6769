#include "plan/sm90_gemm_plan.hpp"

#include <limits>
#include <utility>

#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

constexpr int kShortBlockBytes = 512 << 10;
constexpr int kBlockReserve = 1024;  // shared memory that CUDA takes for each block

struct Request {
  const GemmProblem& problem;
  const Device& device;
  const GemmProblem* second = nullptr;  // of a masked layer, whose first product is `problem`

  [[nodiscard]] bool gated() const { return second != nullptr; }
  [[nodiscard]] int shared_bytes(const GemmPlan& plan) const {
    return std::max(layout_for(plan, problem, gated()).end,
                    gated() ? layout_for(plan, *second, false).end : 0);
  }
};

// What the kernel will be given.
GemmProblem as_quantized(GemmProblem problem) {
  if (problem.a.format != NG_E4M3) problem.a = plan::quantized_view(problem.a, problem.a_scaling, nullptr);
  return problem;
}

int64_t dense_tiles(const GemmPlan& plan, const GemmProblem& problem) {
  return round_up(int64_t{row_tiles_for(static_cast<int>(problem.a.rows), plan.width)}, plan.pair) *
         ceil_div(problem.b.rows, plan.columns);
}

// The rule that keeps a plan's first five fields from serving a problem, or null.
const char* shape_obstacle(const GemmPlan& plan, const Request& request) {
  const GemmProblem& problem = request.problem;
  const bool full = plan.is_full(problem.b), dense = problem.grouping == Grouping::kNone;
  if (plan.width > widest_tile(problem.b)) return "int4 tiles have at most 128 rows";
  if (!full && !plan.is_slim() && plan.columns != kTileColumns) return "this width needs columns=256";
  if (request.gated() && (full || plan.is_slim()))
    return "a masked layer needs columns=256, and for FP8 no width=128";
  if (problem.b.format == NG_E4M3 && promotes_by_row(problem.b) && !plan.is_slim())
    return "FP8 weights in 1 x 128 groups need columns=128 and a width up to 64";
  if (problem.grouping == Grouping::kBands && plan.width > kBandRows)
    return "a tile must stay within its band";
  if (plan.pair > 1 && !(full && dense)) return "pair=2 needs a dense FP8 product and width=128";
  if (plan.promote == 0) {
    if (!problem.options.fast_accumulate || problem.options.batch_invariant)
      return "promote=0 needs fast_accumulate, without batch_invariant";
    if (plan.columns % 64 != 0 || plan.columns == 64) return "promote=0 needs columns=128, 192 or 256";
    if (!full || scales_vary_along_k(problem.a) || scales_vary_along_k(problem.b))
      return "promote=0 needs width=128, and scales that do not vary along K";
  }
  if (plan.split * plan.pair > kMaxCluster || team_capacity(plan, problem, request.device) == 0)
    return "split x pair must be at most 4, and at most the SMs in use";
  if (plan.split == 1) return nullptr;
  if (problem.options.batch_invariant) return "a split cannot be batch_invariant";
  if (!dense || !(full || plan.is_slim()))
    return "a split needs a dense product, and columns=128 or FP8 and width=128";
  if (plan.split > ceil_div(problem.b.cols, kScaleBlock)) return "a split needs a block of K for each part";
  if (dense_tiles(plan, problem) > team_capacity(plan, problem, request.device))
    return "a split needs a cluster for each tile";
  return nullptr;
}

// What add_up_parts receives in the stages.
int inbox_bytes(const GemmPlan& plan) {
  const int rows = plan.width == kRowStep ? kRowStep : std::max(plan.width, kNarrowWidth);
  return ceil_div(kMathWarps, plan.split) * (plan.split - 1) * (rows * plan.columns * 4 / kMathWarps);
}

// The same for its other fields.
const char* tuning_obstacle(const GemmPlan& plan, const Request& request) {
  if (request.shared_bytes(plan) > request.device.shared_bytes)
    return "its stages must fit this GPU's shared memory";
  if (inbox_bytes(plan) > plan.stages * layout_for(plan, request.problem, false).stages.stage_bytes)
    return "its stages must hold the parts of a split";
  const Grouping grouping = request.problem.grouping;
  if (plan.lookahead > 0 && grouping == Grouping::kNone) return "a dense product draws no tickets";
  if (plan.prefetch > 0 && grouping != Grouping::kNone) return "only a dense product can prefetch";
  if (plan.band != kBandTiles && is_counted(grouping)) return "with offsets or counts, band must be 16";
  if (plan.split > 1 && plan.blocks < dense_tiles(plan, request.problem) * plan.split)
    return "blocks must be at least tiles x split";
  return plan.blocks < plan.split * plan.pair ? "blocks must be at least split x pair" : nullptr;
}

// Clusters of three or four small blocks are placed two to an SM, which only the lightest tiles can afford.
bool may_share_sm(const GemmPlan& plan, const View& weights) {
  return plan.is_slim() && (plan.split <= 2 || (plan.width == kRowStep && weights.format == NG_E4M3));
}

// A short slim block leaves half of its SM to the next kernel, which can then prefetch, unless half the SMs
// are free for that.
void choose_stages(GemmPlan& plan, const Request& request) {
  if (plan.stages != plan::kOpen) return;
  const View& weights = request.problem.b;
  const int64_t block_bytes = bytes_of(weights.format, weights.rows * weights.cols) / plan.blocks;
  const bool shares_sm =
      may_share_sm(plan, weights) && 2 * plan.blocks > request.device.sms && block_bytes < kShortBlockBytes;
  const int room =
      shares_sm ? (request.device.shared_bytes - kBlockReserve) / 2 : request.device.shared_bytes;
  plan.stages = weights.format == NG_INT4 ? kMaxStages : 8;
  while (plan.stages > kMinStages && request.shared_bytes(plan) > room) --plan.stages;
}

// Chooses the open fields after the first five.
GemmPlan complete(GemmPlan plan, const Request& request) {
  const GemmProblem& problem = request.problem;
  choose(plan.band, kBandTiles);
  // As few blocks as finish in the same number of waves, so that none waits for a last wave.
  const int capacity = team_capacity(plan, problem, request.device);
  const int64_t tiles = std::max<int64_t>(dense_tiles(plan, problem), 1);
  const auto even_teams = static_cast<int>(round_up(ceil_div(tiles, ceil_div(tiles, capacity)), plan.pair));
  choose(plan.blocks, (problem.grouping == Grouping::kNone ? even_teams : capacity) * plan.split);
  choose_stages(plan, request);
  choose(plan.prefetch, plan.is_slim() && problem.grouping == Grouping::kNone ? 4 : 0);
  choose(plan.handover, plan.is_slim() ? 4 : kAtStart);
  choose(plan.lookahead, problem.grouping == Grouping::kNone ? 0 : 4);
  return plan;
}

bool agrees(int forced, int value) { return forced == plan::kOpen || forced == value; }

// Calls visit(plan) for every choice of the first five fields that `forced` leaves open.
template <class Visit>
void for_each_shape(const GemmPlan& forced, const Request& request, Visit visit) {
  const GemmProblem& problem = request.problem;
  const bool dense = problem.grouping == Grouping::kNone;
  GemmPlan plan = forced;
  for (const int width : {16, 32, 64, kFullRows, kMaxWidth}) {
    for (const int columns : kFullColumns) {
      if (!agrees(forced.width, width) || !agrees(forced.columns, columns)) continue;
      if (forced.width == plan::kOpen && width > widest_tile(problem.b)) continue;
      plan.width = width;
      plan.columns = columns;
      const bool full = plan.is_full(problem.b);
      // With counted rows, the choice would let expected_rows change a result.
      const bool may_skip = full && problem.options.fast_accumulate && !is_counted(problem.grouping);
      const auto range = [](int given, int first, int last) {
        return given == plan::kOpen ? std::pair{first, last} : std::pair{given, given};
      };
      const auto [first_pair, last_pair] = range(forced.pair, 1, full && dense ? 2 : 1);
      const auto [first_split, last_split] =
          range(forced.split, 1, dense && (full || plan.is_slim()) ? kMaxCluster : 1);
      const auto [first_promote, last_promote] = range(forced.promote, may_skip ? 0 : 1, 1);
      for (plan.promote = first_promote; plan.promote <= last_promote; ++plan.promote) {
        for (plan.pair = first_pair; plan.pair <= last_pair; ++plan.pair) {
          for (plan.split = first_split; plan.split <= last_split; ++plan.split) visit(plan);
        }
      }
    }
  }
}

struct Choice {
  GemmPlan plan;
  const char* obstacle = "width must be 16, 32, 64, 128 or 144, and columns 64, 96, 128, 160, 192 or 256";
};

Choice fastest(const GemmPlan& forced, const Request& request) {
  Choice best{forced};
  double best_time = std::numeric_limits<double>::infinity();
  bool has_shape = false;
  for_each_shape(forced, request, [&](const GemmPlan& shape) {
    if (const char* rule = shape_obstacle(shape, request)) {
      // The rule to report is the one met by the plainest shape, or by the furthest that a plan got.
      if (!has_shape && (forced.split != plan::kOpen || shape.split == 1) &&
          (forced.pair != plan::kOpen || shape.pair == 1))
        best.obstacle = rule;
      return;
    }
    has_shape = true;
    const double time = estimate_time(shape, request.problem, request.device);
    if (time >= best_time) return;
    const GemmPlan plan = complete(shape, request);
    const char* rule = tuning_obstacle(plan, request);
    if (rule == nullptr) best_time = time;
    if (rule == nullptr || best.obstacle != nullptr) best = {plan, rule};
  });
  return best;
}

GemmPlan choose_for(const Request& request) {
  const std::string_view text = request.problem.options.plan;
  require(text.empty() || plan::first_word(text) == GemmPlan::kName, "options.plan is \"", text,
          "\"; a plan for this call and GPU starts with ", GemmPlan::kName);
  const Choice choice = fastest(text.empty() ? GemmPlan{} : plan::parse<GemmPlan>(text), request);
  if (choice.obstacle != nullptr)
    fail(NG_INVALID_ARGUMENT, "options.plan is \"", text,
         "\", which cannot serve this call: ", choice.obstacle);
  return choice.plan;
}

std::vector<std::string> list_for(const Request& request) {
  std::vector<std::string> plans{plan::print(choose_for(request))};
  for (const char* kind :
       {"columns=128 width=16", "columns=128 width=32", "columns=128 width=64",
        "columns=128 width=64 split=1", "columns=128 width=64 split=3", "columns=256 width=16",
        "columns=256 width=64", "width=144", "width=128 columns=128", "width=128 columns=192",
        "width=128 columns=256", "width=128 columns=128 split=2 pair=2",
        "width=128 columns=192 split=1 pair=2", "width=128 columns=256 split=3 pair=1",
        "width=128 columns=256 split=1 pair=2 stages=3"}) {
    const Choice choice = fastest(plan::parse<GemmPlan>(concat(GemmPlan::kName, ' ', kind)), request);
    if (choice.obstacle != nullptr) continue;
    const std::string text = plan::print(choice.plan);
    if (std::find(plans.begin(), plans.end(), text) == plans.end()) plans.push_back(text);
  }
  return plans;
}

}  // namespace

GemmPlan choose_plan(const GemmProblem& problem, const Device& device) {
  return choose_for({as_quantized(problem), device});
}

// The first product is twice the second, and so it decides.
GemmPlan choose_plan(const MaskedMoeProblem& problem, const Device& device) {
  const GemmProblem down = plan::down_product(problem, nullptr);
  return choose_for({as_quantized(plan::up_product(problem)), device, &down});
}

std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device) {
  return list_for({as_quantized(problem), device});
}

std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device) {
  const GemmProblem down = plan::down_product(problem, nullptr);
  return list_for({as_quantized(plan::up_product(problem)), device, &down});
}

size_t workspace_bytes(const GemmPlan& plan, const GemmProblem& problem) {
  if (is_empty(problem)) return 0;
  const size_t tickets = plan.lookahead > 0 ? kTicketBytes : 0;
  return tickets + plan::input_bytes(problem.a, problem.a_scaling);
}

size_t workspace_bytes(const GemmPlan& plan, const MaskedMoeProblem& problem) {
  return workspace_bytes(plan, plan::up_product(problem)) +
         plan::quantized_bytes(plan::hidden_view(problem, nullptr), {});
}

int team_capacity(const GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  const int cluster = plan.split * plan.pair;
  return std::min(device.clusters.at(cluster), device.blocks_for(problem.options) / cluster) * plan.pair;
}

// Parts that start on a whole batch of scales, or a whole fetch of L2, load faster than even ones.
int k_shift_for(const GemmPlan& plan, const GemmProblem& problem) {
  const int64_t part_blocks = problem.b.cols / kScaleBlock / plan.split;
  return part_blocks >= 4 * kScaleBatch ? 2 : part_blocks >= kScaleBatch ? 1 : 0;
}

GemmSchedule schedule_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                          bool gated) {
  GemmSchedule schedule = GemmSchedule::of(
      problem, {plan.width, plan.columns, plan.split, plan.pair, plan.band, k_shift_for(plan, problem)},
      gated);
  schedule.teams =
      std::min(team_capacity(plan, problem, device), plan.blocks / (plan.split * plan.pair) * plan.pair);
  if (problem.grouping == Grouping::kNone) schedule.teams = std::min(schedule.teams, schedule.dense_tiles());
  return schedule;
}

GemmLayout layout_for(const GemmPlan& plan, const GemmProblem& problem, bool gated) {
  GemmLayout layout{};
  const int spare_bytes = plan.has_full_tiles(problem.b) ? kMathWarps * kChunkBytes : 0;
  layout.stages = stage_layout(kGemmControlBytes + spare_bytes, plan.stages, problem.b, plan.columns,
                               plan.width, gated ? activation_bytes(plan.width) : 0);
  if (!scales_vary_along_k(problem.a) && !scales_vary_along_k(problem.b)) {
    // One batch of ones serves every slot.
    layout.stages.end = layout.stages.first_scales + std::exchange(layout.stages.batch_bytes, 0);
  }
  layout.first_factors = layout.stages.end;
  layout.group_table = layout.first_factors + (has_factors(problem) ? kFactorSlots * kFactorBytes : 0);
  layout.end = layout.group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4;
  return layout;
}

}  // namespace ng::sm90
