#include "plan/sm90_time.hpp"

#include <cmath>

namespace ng::sm90 {
namespace {

// The rows to expect, which steer speed and never a result.
struct Load {
  double groups;   // that have rows
  double rows;     // in each
  double m_tiles;  // in each
};

Load expected_load(const GemmPlan& plan, const GemmProblem& problem) {
  const auto most = static_cast<double>(std::max<int64_t>(problem.a.rows, 1));
  const RowTiling tiling = RowTiling::of(plan.tile_m);
  if (!is_counted(problem.grouping))
    return {1, most, static_cast<double>(round_up(tiling.tiles_for(static_cast<int>(most)), plan.multicast))};
  Load load{static_cast<double>(problem.b.groups), most, 0};
  if (problem.grouping == Grouping::kOffsets) {
    load.groups = std::min(load.groups, most);
    load.rows = most / load.groups;
  }
  if (problem.options.expected_rows > 0) load.rows = std::min<double>(problem.options.expected_rows, most);
  // Counts vary, and a group that overflows its tile loads its weights again.
  const double high = std::min(load.rows + 3 * std::sqrt(load.rows), most);
  load.m_tiles = std::max(tiling.tiles_for(static_cast<int>(high)), 1);
  const bool decoded = needs_decoding(plan.kernel->format);
  const double spare = decoded ? plan.tile_m - tiling.step.value : 0;
  if (plan.tile_m > kFullTileM || decoded)
    load.m_tiles = std::min(load.m_tiles, std::max((high - spare) / tiling.step.value, 1.0));
  return load;
}

// Of three steps that overlap, but not perfectly.
double overlapped(double a, double b, double c) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

// Of one K tile on one SM. `busy` is the share of the SMs at work.
double k_tile_time(const GemmPlan& plan, const Weights& weights, double rows, double busy,
                   const Costs& costs) {
  const bool one_half = plan.tile_n < kMaxTileN;
  if (plan.kernel->kind().weight_only()) {
    const double decode = info_of(weights.format).decoder == Decoder::kInt4 ? 1 : costs.wide_not_int4;
    if (plan.kernel->family == Family::kSmallM)
      return costs.small_wide * decode + costs.small_wide_m * rows / kSmallTileM;
    return overlapped(costs.wide * decode, costs.wide_m * rows / kSmallTileM, 0) *
           (one_half ? costs.wide_half : 1);
  }
  const int promotions = folds_scales(plan.kernel->kind()) ? 1 : scales_in_k_tile(weights.format);
  const double height = rows / kSmallTileM * (1 + costs.further_promotion * (promotions - 1));
  if (plan.kernel->family == Family::kSmallM) {
    if (needs_decoding(weights.format)) return costs.small_decoded + costs.small_decoded_m * height;
    if (rows <= 2 * kStepM || promotes_by_row(weights))
      return costs.small_swap_ab + costs.small_swap_ab_m * height;
    return busy > 0.5 && plan.split_k <= 2 ? costs.small_direct_sharing : costs.small_direct;
  }
  if (needs_decoding(weights.format))
    return (costs.decoded + costs.decoded_m * height) * (one_half ? costs.decoded_half : 1) *
           (plan.promote != 0 ? 1 : costs.unpromoted);
  if (rows <= kSmallTileM) return costs.swap_ab + costs.swap_ab_m * height;
  return (costs.direct + costs.direct_n * plan.tile_n / kMaxTileN) * (plan.tile_n == 160 ? costs.n160 : 1) *
         (1 + costs.clock_drop * busy) * (plan.promote != 0 ? 1 : costs.unpromoted);
}

// With its share of a scale.
double bytes_per_weight(const Weights& weights) {
  const double scale_bits = is_group_scaled(weights.format) ? info_of(weights.scales.dtype).bits : 0;
  return (info_of(weights.format).bits + scale_bits / group_k_of(weights.format)) / 8;
}

// What a layer in decode is expected to read.
struct LayerLoad {
  double pairs, experts;  // those of this rank
  double expert_bytes;
};

LayerLoad expected_load(const MoeProblem& problem, const Costs& costs) {
  const auto all = static_cast<double>(problem.global_experts());
  const double shared = problem.shared_experts(), routed = problem.experts() - shared;
  const double chance = std::min((problem.top_k() - shared) / all, 1.0),
               tokens = static_cast<double>(problem.tokens());
  const double draws = std::min(tokens, 1 + (tokens - 1) / costs.clumping);
  return {tokens * (chance * routed + shared), (1 - std::pow(1 - chance, draws)) * routed + shared,
          3.0 * problem.hidden() * problem.intermediate() * bytes_per_weight(problem.down)};
}

}  // namespace

double estimate_pair_time(const MoeProblem& problem, const Device& device, const Costs& costs) {
  const auto [pairs, experts, bytes] = expected_load(problem, costs);
  const double memory =
      bytes * (experts / costs.layer_bytes_per_us + (pairs - experts) / costs.repeated_bytes_per_us);
  // Every pair gets the same whole number of SMs.
  const double sms = std::max(std::floor(device.ctas_for(problem.options) / std::max(pairs, 1.0)), 1.0);
  const double strips = 3.0 * problem.hidden() * problem.intermediate() / (kStripRows * kTileK);
  const double strip = problem.weight_only()                 ? costs.wide_strip
                       : needs_decoding(problem.down.format) ? costs.decoded_strip
                                                             : costs.strip;
  const double vectors =
      needs_decoding(kind_for(problem).format) ? pairs * problem.intermediate() / kTileK : 0;
  return costs.pair_launch + vectors * costs.decoded_vector +
         overlapped(memory, strips / sms * strip, pairs * strips / device.ctas_for(problem.options) * strip);
}

double estimate_tile_time(const MoeProblem& problem, const Device& device, const Costs& costs) {
  const LayerLoad load = expected_load(problem, costs);
  const double k_tile = needs_decoding(kind_for(problem).format) ? costs.decoded_up_k_tile : costs.up_k_tile;
  const double down_tiles = load.experts * problem.hidden() / kMaxTileN / device.ctas_for(problem.options);
  return costs.tile_launch + down_tiles * costs.down_tile +
         overlapped(load.experts * load.expert_bytes / costs.layer_bytes_per_us,
                    k_tile * problem.hidden() / kTileK, 0);
}

double estimate_expert_time(const MoeProblem& problem, const Device& device, const Costs& costs) {
  const LayerLoad load = expected_load(problem, costs);
  const double past_tile =
      std::max(1 - kExpertTileM / std::max(static_cast<double>(problem.tokens()), 1.0), 0.0);
  const double m_tiles = load.experts + costs.expert_repeats * past_tile * load.pairs;
  const auto rounds = [&](int n_tiles) {
    return std::max(m_tiles * n_tiles / device.ctas_for(problem.options), 1.0);
  };
  const double stage = problem.weight_only()                 ? costs.wide_expert_stage
                       : needs_decoding(problem.down.format) ? costs.decoded_expert_stage
                                                             : costs.expert_stage;
  const double up = rounds(ceil_div(problem.intermediate(), kExpertTileChannels)) *
                    ceil_div(problem.hidden(), 2 * kTileK) * stage;
  const double down_tiles = rounds(ceil_div(problem.hidden(), kHalfN));
  const double down = down_tiles * ceil_div(problem.intermediate(), kTileK) * stage;
  return costs.expert_launch + down_tiles * costs.expert_down_tile +
         overlapped(m_tiles * load.expert_bytes / costs.layer_bytes_per_us, up + down, 0);
}

double estimate_time(const ConvertPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs) {
  const GemmProblem pass = swapped_pass(plan, problem, 0, nullptr);
  const double convert =
      costs.convert_launch + static_cast<double>(pass.a.rows * pass.a.cols) / costs.converted_per_us;
  return static_cast<double>(ceil_div(problem.b.rows, plan.pass_rows)) *
         (convert + estimate_time(choose_transposed_plan(pass, device), pass, device, costs));
}

double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs) {
  const Family family = plan.kernel->family;
  const auto n = static_cast<double>(problem.b.rows), k = static_cast<double>(problem.b.cols);
  const double weight_bytes = bytes_per_weight(problem.b);
  const Load load = expected_load(plan, problem);
  const double live_rows = std::min<double>(load.rows, RowTiling::of(plan.tile_m).step.value);
  const bool full = family == Family::kLargeM || (plan.has_full_tiles() && live_rows > kSmallTileM);
  double rows = full ? kFullTileM : std::ceil(live_rows / kStepM) * kStepM;
  // Past 128 rows a tall tile has a loop for every 64.
  if (plan.tile_m == kTallTileM && rows >= kFullTileM)
    rows = is_counted(problem.grouping) ? std::min<double>(rows + 3 * kStepM, kTallTileM)
                                        : std::ceil(rows / kSmallTileM) * kSmallTileM;
  const double area = rows * plan.tile_n / (kFullTileM * kMaxTileN);

  const double tiles = std::max(load.groups * load.m_tiles * std::ceil(n / plan.tile_n), 1.0);
  const double waves = std::ceil(tiles / max_wave(plan, problem, device));
  const int run = 1 << k_shift_for(plan, problem);
  const double k_tiles = std::ceil(k / kTileK / run / plan.split_k) * run;
  const double busy = tiles * plan.split_k / waves / device.sms;
  const double last_rows = load.rows - (load.m_tiles - 1) * kFullTileM;
  const bool overflows = plan.tile_m == kMaxTileM && last_rows > kFullTileM && !is_counted(problem.grouping);
  const double compute =
      waves * k_tiles * k_tile_time(plan, problem.b, rows, busy, costs) * (overflows ? costs.overflow : 1) +
      (waves - 1) * area * (full ? costs.hidden_output : costs.exposed_output);
  const double reloads = rows <= kSmallTileM && load.m_tiles > 1 ? costs.reloads : 1;
  const double memory =
      reloads * load.groups * (n * k * weight_bytes + load.rows * (k + n)) / costs.memory_bytes_per_us;
  const double l2 =
      tiles * k *
      (plan.tile_n * weight_bytes / plan.multicast + live_rows * (problem.weight_only() ? 2 : 1)) /
      costs.l2_bytes_per_us;

  double time = overlapped(compute, memory, l2) + costs.exposed_output * area;
  if (family != Family::kSmallM) {
    const bool decoded =
        info_of(problem.b.format).bits < 8 && !problem.weight_only() && load.rows <= kSmallTileM;
    time += full ? costs.large_launch : decoded ? costs.decoded_launch : costs.variable_launch;
  } else {
    time += busy <= 0.5 && compute < memory ? costs.prefetched_launch : costs.small_launch;
    if (plan.split_k == kMaxCluster && busy > 0.5 && load.rows > kStepM) time += costs.crowded_clusters;
  }
  if (plan.split_k > 1) time += costs.split_k_part * plan.split_k + costs.split_k_output * area;
  if (!is_counted(problem.grouping) || family == Family::kVariableM) return time;
  return time * (needs_decoding(plan.kernel->format) ? costs.fixed_decoded_tile : costs.fixed_tile);
}

}  // namespace ng::sm90
