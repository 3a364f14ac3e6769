// How long a product takes under a plan. Times are microseconds, and the constants are fitted on an H100.
#include <cmath>

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {
namespace {

constexpr double kMemoryBytesPerUs = 2.9e6;
constexpr double kL2BytesPerUs = 12.6e6;

// The rows to expect, which steer speed and never a result.
struct Load {
  double groups;     // that have rows
  double rows;       // in each
  double row_tiles;  // in each
};

Load expected_load(const GemmPlan& plan, const GemmProblem& problem) {
  const auto most = static_cast<double>(std::max<int64_t>(problem.a.rows, 1));
  if (!is_counted(problem.grouping)) {
    const int tiles = row_tiles_for(static_cast<int>(most), plan.width);
    return {1, most, static_cast<double>(round_up(tiles, plan.pair))};
  }
  Load load{static_cast<double>(problem.b.groups), most, 0};
  if (problem.grouping == Grouping::kOffsets) {
    load.groups = std::min(load.groups, most);
    load.rows = most / load.groups;
  }
  if (problem.options.expected_rows > 0) load.rows = std::min<double>(problem.options.expected_rows, most);
  // Counts vary, and a group that overflows its tile loads its weights again.
  const double high = std::min(load.rows + 3 * std::sqrt(load.rows), most);
  load.row_tiles = std::max(row_tiles_for(static_cast<int>(high), plan.width) * 1.0, 1.0);
  if (plan.width > kFullRows || problem.b.format == NG_INT4) {
    load.row_tiles = std::min(load.row_tiles, std::max(high / std::min(plan.width, kFullRows), 1.0));
  }
  return load;
}

// Of one block of K on one SM. `busy` is the share of the SMs at work: with all of them, the clock falls.
double block_time(const GemmPlan& plan, const View& weights, double rows, double busy) {
  const bool int4 = weights.format == NG_INT4;
  if (plan.is_slim() && int4) return 0.27 + 0.08 * rows / kNarrowWidth;
  // Beside the next kernel's block, a short tile has too few stages to hide the latency of memory.
  if (plan.is_slim() && rows > 2 * kRowStep && !promotes_by_row(weights))
    return busy > 0.5 && plan.split <= 2 ? 0.28 : 0.213;
  if (plan.is_slim()) return 0.148 + 0.167 * rows / kNarrowWidth;
  if (int4) return 0.47 + 0.42 * rows / kFullRows;
  if (rows <= kNarrowWidth) return 0.177 + 0.376 * rows / kNarrowWidth;
  const double short_products = plan.columns == 160 ? 1.04 : 1;
  return (0.05 + 0.478 * plan.columns / kTileColumns) * short_products * (1 + 0.293 * busy) *
         (plan.promote != 0 ? 1 : 0.9);
}

double fourth_power(double value) { return value * value * value * value; }

}  // namespace

double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  const bool int4 = problem.b.format == NG_INT4;
  const auto n = static_cast<double>(problem.b.rows), k = static_cast<double>(problem.b.cols);
  const double weight_bytes = int4 ? 0.53 : 1;
  const Load load = expected_load(plan, problem);
  const double live_rows = std::min<double>(load.rows, std::min(plan.width, kFullRows));
  const bool full = plan.is_full(problem.b) || (!int4 && live_rows > kNarrowWidth);
  const double rows = full ? kFullRows : std::ceil(live_rows / kRowStep) * kRowStep;
  const double area = rows * plan.columns / (kFullRows * kTileColumns);

  const double tiles = std::max(load.groups * load.row_tiles * std::ceil(n / plan.columns), 1.0);
  const double waves = std::ceil(tiles / team_capacity(plan, problem, device));
  const int run = 1 << k_shift_for(plan, problem);
  const double k_blocks = std::ceil(k / kScaleBlock / run / plan.split) * run;
  const double busy = tiles * plan.split / waves / device.sms;
  // The tile with overflow is the one that the others wait for.
  const double last_rows = load.rows - (load.row_tiles - 1) * kFullRows;
  const double overflow =
      plan.width > kFullRows && last_rows > kFullRows && !is_counted(problem.grouping) ? 1.3 : 1;
  // A full tile's output leaves while the next is multiplied. Nothing hides the last tile's.
  const double last_output = 2.5 * area, earlier_output = full ? 1.5 * area : last_output;
  const double compute =
      waves * k_blocks * block_time(plan, problem.b, rows, busy) * overflow + (waves - 1) * earlier_output;
  // Narrow row tiles that share weights do not all find them in L2.
  const double reloads = rows <= kNarrowWidth && load.row_tiles > 1 ? 1.12 : 1;
  const double memory =
      reloads * load.groups * (n * k * weight_bytes + load.rows * (k + n)) / kMemoryBytesPerUs;
  const double l2 = tiles * k * (plan.columns * weight_bytes / plan.pair + live_rows) / kL2BytesPerUs;

  // The three overlap, but not perfectly.
  const double overlapped =
      std::sqrt(std::sqrt(fourth_power(compute) + fourth_power(memory) + fourth_power(l2)));
  // With half the SMs free, the next kernel prefetches without taking room from this one.
  const double launch = full ? 2.3 : !plan.is_slim() ? 2.8 : busy <= 0.5 && compute < memory ? 0.8 : 1.85;
  // The largest clusters crowd into some of the GPCs.
  const bool crowded = plan.is_slim() && plan.split == kMaxCluster && busy > 0.5 && load.rows > kRowStep;
  const double time = (crowded ? 0.6 : 0) + overlapped + launch + last_output +
                      (plan.split > 1 ? 0.19 * plan.split + 2.1 * area : 0);
  // Whatever a group's count turns out to be, the mixed kernel has a tile for it.
  const bool mixed = !plan.is_slim() && !plan.is_full(problem.b);
  return is_counted(problem.grouping) && !mixed ? 1.1 * time : time;
}

}  // namespace ng::sm90
