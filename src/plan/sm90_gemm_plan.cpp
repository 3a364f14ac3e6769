#include "plan/sm90_gemm_plan.hpp"

#include <limits>
#include <utility>

#include "plan/activations.hpp"
#include "plan/sm90_time.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

constexpr int kBriefCtaBytes = 512 << 10;  // of weights

struct Request {
  GemmProblem problem;  // as the kernel will get it
  const Device& device;
  const GemmProblem* second = nullptr;  // of a masked layer, whose first GEMM is `problem`
  bool transposed = false;

  [[nodiscard]] bool gated() const { return second != nullptr; }
  [[nodiscard]] bool dense() const { return problem.grouping == Grouping::kNone; }
  [[nodiscard]] int shared_bytes(const GemmPlan& plan) const {
    return std::max(layout_for(plan, problem, gated()).end,
                    gated() ? layout_for(plan, *second, false).end : 0);
  }
  [[nodiscard]] int64_t dense_tiles(const GemmPlan& plan) const {
    const int64_t m_tiles = RowTiling::of(plan.tile_m).tiles_for(static_cast<int>(problem.a.rows));
    return round_up(m_tiles, plan.multicast) * ceil_div(problem.b.rows, plan.tile_n);
  }
};

// Folded scales count as constant.
bool has_constant_scales(const GemmProblem& problem) {
  return !scales_vary_along_k(problem.a) && (problem.b.has_late_scales() || folds_scales(kind_for(problem)));
}

// The `promote` of a plan that does not name it, or kOpen for either. With counted rows, a choice would let
// expected_rows change a result: MXFP4 has a kernel without promotion for any count, and FP8 has not.
int usual_promotion(const Request& request) {
  const GemmProblem& problem = request.problem;
  if (!problem.options.fast_accumulate) return 1;
  if (!is_counted(problem.grouping)) return plan::kOpen;
  const bool skips = folds_scales(kind_for(problem)) && has_constant_scales(problem) && !request.gated() &&
                     !problem.options.batch_invariant && problem.options.plan.empty();
  return skips ? 0 : 1;
}

// The rule that keeps a plan's shape from serving a problem, or null.
const char* shape_obstacle(const GemmPlan& plan, const Request& request) {
  const GemmProblem& problem = request.problem;
  const Kernel& kernel = *plan.kernel;
  if (request.gated() && !kernel.has(kGated)) return "a masked layer needs a tile whose kernel can be gated";
  if (promotes_by_row(problem.b) && !kernel.has(kRowScales))
    return "this tile's kernel takes no weights in 1 x 128 groups";
  if (problem.grouping == Grouping::kBands && kBandRows % plan.tile_m != 0)
    return "a tile must stay within its band";
  if (plan.multicast > 1 && !(kernel.has(kMulticast) && request.dense()))
    return "multicast=2 needs a dense GEMM, and a tile whose kernel has it";
  if (kernel.has(kUnpromoted)) {
    if (!problem.options.fast_accumulate || problem.options.batch_invariant)
      return "promote=0 needs fast_accumulate, without batch_invariant";
    if (!has_constant_scales(problem)) return "promote=0 needs scales that do not vary along K";
  }
  if (plan.split_k * plan.multicast > kMaxCluster || max_wave(plan, problem, request.device) == 0)
    return "split_k x multicast must be at most 4 (2 in a green context), and at most the SMs in use";
  if (plan.split_k == 1) return nullptr;
  if (problem.options.batch_invariant) return "split-K cannot be batch_invariant";
  if (!kernel.has(kSplitK) || !request.dense())
    return "split-K needs a dense GEMM, and a tile whose kernel has it";
  if (plan.split_k > ceil_div(problem.b.cols, kTileK)) return "split-K needs a K tile for each part";
  if (request.dense_tiles(plan) > max_wave(plan, problem, request.device))
    return "split-K needs a cluster for each tile";
  return nullptr;
}

// What reduce_split_k receives in the stages.
int inbox_bytes(const GemmPlan& plan) {
  const int rows = plan.tile_m == kStepM ? kStepM : std::max(plan.tile_m, kSmallTileM);
  return ceil_div(kConsumerWarps, plan.split_k) * (plan.split_k - 1) *
         (rows * plan.tile_n * 4 / kConsumerWarps);
}

// The rule that keeps its other fields from serving it, or null.
const char* tuning_obstacle(const GemmPlan& plan, const Request& request) {
  if (request.shared_bytes(plan) > request.device.shared_bytes)
    return "its stages must fit this GPU's shared memory";
  if (inbox_bytes(plan) > plan.stages * layout_for(plan, request.problem, false).stages.stage_bytes)
    return "its stages must hold the parts of a split K";
  if (plan.lookahead > 0 && request.dense()) return "a dense GEMM draws no tickets";
  if (plan.prefetch > 0 && !request.dense()) return "only a dense GEMM can prefetch";
  if (plan.raster != kRaster && is_counted(request.problem.grouping))
    return "with offsets or counts, raster must be 16";
  if (plan.split_k > 1 && plan.ctas < request.dense_tiles(plan) * plan.split_k)
    return "ctas must be at least tiles x split_k";
  return plan.ctas < plan.split_k * plan.multicast ? "ctas must be at least split_k x multicast" : nullptr;
}

// A brief small-M CTA leaves half of its SM to the next kernel, which can then prefetch, unless half the SMs
// are free for that. Clusters of three or four such CTAs are placed two to an SM, which only the lightest
// tiles can afford.
bool shares_sm(const GemmPlan& plan, const Request& request) {
  const Weights& weights = request.problem.b;
  const bool light = plan.split_k <= 2 || (plan.tile_m == kStepM && !needs_decoding(plan.kernel->format));
  return plan.kernel->family == Family::kSmallM && light && 2 * plan.ctas > request.device.sms &&
         bytes_of(weights.dtype, weights.rows * weights.cols) / plan.ctas < kBriefCtaBytes;
}

// Chooses the open fields of a plan that has a shape.
GemmPlan complete(GemmPlan plan, const Request& request) {
  const Device& device = request.device;
  choose(plan.raster, kRaster);
  // As few CTAs as finish in the same number of waves, so that none waits for a last wave.
  const int most = max_wave(plan, request.problem, device);
  const int64_t tiles = std::max<int64_t>(request.dense_tiles(plan), 1);
  const int even_wave = round_up(even_part(tiles, most), plan.multicast);
  choose(plan.ctas, (request.dense() ? even_wave : most) * plan.split_k);
  if (plan.stages == plan::kOpen) {
    const int room = shares_sm(plan, request) ? (device.shared_bytes - kCtaReserve) / 2 : device.shared_bytes;
    plan.stages = plan.kernel->stages;
    while (plan.stages > kMinStages && request.shared_bytes(plan) > room) --plan.stages;
  }
  const bool small_m = plan.kernel->family == Family::kSmallM;
  choose(plan.prefetch, small_m && request.dense() ? 4 : 0);
  choose(plan.pdl_trigger, small_m ? 4 : kAtStart);
  choose(plan.lookahead, request.dense() ? 0 : 4);
  return plan;
}

bool agrees(int forced, int value) { return forced == plan::kOpen || forced == value; }

// Calls visit(plan) for every shape that a kernel has and `forced` leaves open.
template <class Visit>
void for_each_shape(const GemmPlan& forced, const Request& request, Visit visit) {
  const GemmProblem& problem = request.problem;
  const int promote = forced.promote != plan::kOpen ? forced.promote : usual_promotion(request);
  const KernelKind kind = kind_for(problem);
  const int cluster = request.device.largest_cluster(problem.options);
  GemmPlan plan = forced;
  for (const Kernel& kernel : kKernels) {
    if (kernel.kind() != kind || !is_gemm(kernel.family) || kernel.has(kTransposed) != request.transposed)
      continue;
    plan.kernel = &kernel;
    plan.tile_n = kernel.tile_n;
    plan.promote = kernel.has(kUnpromoted) ? 0 : 1;
    if (!agrees(forced.tile_n, plan.tile_n) || !agrees(promote, plan.promote)) continue;
    const auto range = [&](int given, Feature feature, int most) {
      if (given != plan::kOpen) return std::pair{given, given};
      return std::pair{1, kernel.has(feature) && request.dense() ? most : 1};
    };
    const auto [first_multicast, last_multicast] = range(forced.multicast, kMulticast, std::min(cluster, 2));
    for (const int tile_m : kernel.tile_m) {
      if (tile_m == 0 || !agrees(forced.tile_m, tile_m)) continue;
      plan.tile_m = tile_m;
      for (plan.multicast = first_multicast; plan.multicast <= last_multicast; ++plan.multicast) {
        const auto [first_split, last_split] =
            range(forced.split_k, kSplitK, std::max(cluster / plan.multicast, 1));
        for (plan.split_k = first_split; plan.split_k <= last_split; ++plan.split_k) visit(plan);
      }
    }
  }
}

struct Choice {
  GemmPlan plan;  // without a kernel if none has the forced tile
  const char* obstacle = "no kernel has that tile";
};

Choice fastest(const GemmPlan& forced, const Request& request) {
  Choice best{forced};
  double best_time = std::numeric_limits<double>::infinity();
  bool has_shape = false;
  for_each_shape(forced, request, [&](const GemmPlan& shape) {
    if (const char* rule = shape_obstacle(shape, request)) {
      // The rule to report is the one met by the plainest shape, or by the furthest that a plan got.
      if (!has_shape && (forced.split_k != plan::kOpen || shape.split_k == 1) &&
          (forced.multicast != plan::kOpen || shape.multicast == 1))
        best = {shape, rule};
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

std::string tiles_of(const GemmProblem& problem) {
  std::string text;
  for (const Kernel& kernel : kKernels) {
    if (kernel.kind() != kind_for(problem) || !is_gemm(kernel.family) || kernel.has(kTransposed)) continue;
    text += concat(text.empty() ? "" : "; ", "tile_m=", plan::either(kernel.tile_m),
                   " tile_n=", kernel.tile_n, kernel.has(kUnpromoted) ? " promote=0" : "");
  }
  return concat(". For ", info_of(problem.b.format).name, " weights and these activations Hopper has ",
                text.empty() ? "none" : text);
}

GemmPlan choose_for(const Request& request) {
  const std::string_view text = request.problem.options.plan;
  const auto [plan, rule] = fastest(plan::parse_forced<GemmPlan>(text), request);
  if (rule != nullptr) {
    fail(NG_INVALID_ARGUMENT, "options.plan is \"", text, "\", which cannot serve this call: ", rule,
         plan.kernel == nullptr ? tiles_of(request.problem) : "");
  }
  return plan;
}

std::vector<std::string> list_for(const Request& request) {
  std::vector<std::string> plans{plan::print(choose_for(request))};
  for (const char* kind :
       {"tile_m=16 tile_n=128", "tile_m=32 tile_n=128", "tile_m=64 tile_n=128",
        "tile_m=64 tile_n=128 split_k=1", "tile_m=64 tile_n=128 split_k=3", "tile_m=16 tile_n=256",
        "tile_m=64 tile_n=256", "tile_m=96", "tile_m=144", "tile_m=256", "tile_m=256 split_k=2",
        "tile_m=128 tile_n=128", "tile_m=128 tile_n=192", "tile_m=128 tile_n=256",
        "tile_m=128 tile_n=128 split_k=2 multicast=2", "tile_m=128 tile_n=192 split_k=1 multicast=2",
        "tile_m=128 tile_n=256 split_k=3 multicast=1",
        "tile_m=128 tile_n=256 split_k=1 multicast=2 stages=3"}) {
    const Choice choice = fastest(plan::parse<GemmPlan>(concat(GemmPlan::kName, ' ', kind)), request);
    if (choice.obstacle == nullptr) plan::add_once(plans, plan::print(choice.plan));
  }
  return plans;
}

}  // namespace

GemmPlan choose_plan(const GemmProblem& problem, const Device& device) {
  return choose_for({plan::as_quantized(problem), device});
}

// The first GEMM is twice the second, and so it decides.
GemmPlan choose_plan(const MaskedMoeProblem& problem, const Device& device) {
  const GemmProblem down = plan::down_gemm(problem, nullptr);
  return choose_for({plan::as_quantized(plan::up_gemm(problem)), device, &down});
}

GemmPlan choose_transposed_plan(const GemmProblem& problem, const Device& device) {
  return choose_for({problem, device, nullptr, true});
}

GemmPlan plan_of_down(GemmPlan plan) {
  const KernelKind kind = plan.kernel->kind().of_down();
  if (kind == plan.kernel->kind()) return plan;
  plan.kernel = std::ranges::find_if(kKernels, [&](const Kernel& kernel) {
    return kernel.kind() == kind && is_gemm(kernel.family) && kernel.has(kGated);
  });
  return plan;
}

std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device) {
  return list_for({plan::as_quantized(problem), device});
}

std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device) {
  const GemmProblem down = plan::down_gemm(problem, nullptr);
  return list_for({plan::as_quantized(plan::up_gemm(problem)), device, &down});
}

size_t workspace_bytes(const GemmPlan& plan, const GemmProblem& problem) {
  if (is_empty(problem)) return 0;
  const size_t tickets = plan.lookahead > 0 ? kTicketBytes : 0;
  // Tokens that the call quantises are reordered where they are.
  const bool copies = folds_scales(kind_for(problem)) && problem.a.dtype == NG_E4M3;
  return tickets + (copies ? plan::padded_bytes(problem.a) : plan::input_bytes(problem.a, problem.a_scaling));
}

size_t workspace_bytes(const GemmPlan& plan, const MaskedMoeProblem& problem) {
  return workspace_bytes(plan, plan::up_gemm(problem)) +
         plan::hidden_bytes(plan::hidden_view(problem, nullptr));
}

int max_wave(const GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  const int cluster = plan.split_k * plan.multicast;
  return std::min(device.clusters.at(cluster), device.ctas_for(problem.options) / cluster) * plan.multicast;
}

// Parts that start on a whole batch of scales, or a whole fetch of L2, load faster than even ones.
int k_shift_for(const GemmPlan& plan, const GemmProblem& problem) {
  const int64_t part_k_tiles = problem.b.cols / kTileK / plan.split_k;
  return part_k_tiles >= 4 * kScaleBatch ? 2 : part_k_tiles >= kScaleBatch ? 1 : 0;
}

GemmSchedule schedule_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                          int channels) {
  GemmSchedule schedule = GemmSchedule::of(
      problem,
      {plan.tile_m, plan.tile_n, plan.split_k, plan.multicast, plan.raster, k_shift_for(plan, problem)},
      channels);
  schedule.wave =
      std::min(max_wave(plan, problem, device), plan.ctas / (plan.split_k * plan.multicast) * plan.multicast);
  if (problem.grouping == Grouping::kNone) schedule.wave = std::min(schedule.wave, schedule.dense_tiles());
  return schedule;
}

GemmLayout layout_for(const GemmPlan& plan, const GemmProblem& problem, bool gated) {
  GemmLayout layout{};
  const KernelKind kind = plan.kernel->kind();
  const int spare_bytes = plan.has_full_tiles() ? kConsumerWarps * kChunkBytes : 0;
  layout.stages =
      stage_layout(kGemmControlBytes + spare_bytes, plan.stages, problem.b, kind,
                   Pitches().hold(problem.b, kind, plan.split_k > 1), plan.tile_m, plan.tile_n, gated);
  if (!kind.weight_only() && !scales_vary_along_k(problem.a) && problem.b.has_late_scales()) {
    // One batch of ones serves every slot.
    layout.stages.end = layout.stages.first_scales + std::exchange(layout.stages.batch_bytes, 0);
  }
  layout.first_late_scales = layout.stages.end;
  layout.group_table = layout.first_late_scales +
                       (has_late_step(problem) ? kLateSlots * late_bytes(plan.kernel->max_tile_m()) : 0);
  layout.end = layout.group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4;
  return layout;
}

}  // namespace ng::sm90
