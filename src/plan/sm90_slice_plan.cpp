#include "plan/sm90_slice_plan.hpp"

#include "plan/activations.hpp"
#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {
namespace {

int rows_b_of(const SlicePlan& plan, const GemmProblem& problem) {
  return kSliceKernels.at(kernel_for(plan, problem)).rows_b;
}

// The rule that keeps every plan of this kind from serving a problem, or null.
const char* problem_obstacle(const GemmProblem& problem) {
  if (kind_for(problem) != KernelKind{WeightFormat::kFp8, MmaType::kE4m3} ||
      problem.grouping != Grouping::kNone || problem.a.rows > kSliceRowsA ||
      problem.b.scales.dtype != NG_FLOAT32)
    return "it needs a dense FP8 GEMM of at most 64 rows, with FP32 scales";
  return problem.options.batch_invariant ? "it cannot be batch_invariant" : nullptr;
}

int most_clusters(const SlicePlan& plan, const GemmProblem& problem, const Device& device) {
  return std::min(device.clusters.at(plan.split_k), device.ctas_for(problem.options) / plan.split_k);
}

const char* obstacle(const SlicePlan& plan, const GemmProblem& problem, const Device& device) {
  if (const char* rule = problem_obstacle(problem)) return rule;
  if (plan.tile_n % 8 != 0) return "tile_n must be a multiple of 8";
  if (kernel_for(plan, problem) == kSliceKernels.size())
    return "beside more than 32 rows, tile_n must be at most 48";
  if (plan.ctas(problem) > int64_t{most_clusters(plan, problem, device)} * plan.split_k)
    return "its CTAs must not outnumber the SMs in use";
  const SliceLayout layout = layout_for(plan, problem);
  if (layout.k_tiles > kMaxSliceKTiles) return "K must be at most 4096 x split_k";
  return layout.end > device.shared_bytes ? "a CTA's weights and tokens must fit this GPU's shared memory"
                                          : nullptr;
}

// As many CTAs as run at once.
SlicePlan with_tile_n(SlicePlan plan, const GemmProblem& problem, const Device& device) {
  const int64_t rows = ceil_div(problem.b.rows, std::max(most_clusters(plan, problem, device), 1));
  plan::choose(plan.tile_n, static_cast<int>(std::clamp<int64_t>(round_up(rows, 8), 8, kSliceRowsA)));
  return plan;
}

// A K tile takes an SM as long however few rows A has, and longer with more of B. Beyond this they outlast
// the loads.
bool keeps_up(const SlicePlan& plan, const GemmProblem& problem) {
  constexpr int kFixedCost = 24, kMostCost = 16 * (kFixedCost + 48);
  return layout_for(plan, problem).k_tiles * (kFixedCost + rows_b_of(plan, problem)) <= kMostCost;
}

// A split costs less than a CTA's K tiles past the sixteenth.
SlicePlan complete(SlicePlan plan, const GemmProblem& problem, const Device& device) {
  const SlicePlan halves = with_tile_n({plan.tile_n, 2}, problem, device);
  const bool splits = problem.b.cols > 16 * kTileK && obstacle(halves, problem, device) == nullptr;
  plan::choose(plan.split_k, splits ? 2 : 1);
  return with_tile_n(plan, problem, device);
}

}  // namespace

size_t kernel_for(const SlicePlan& plan, const GemmProblem& problem) {
  const auto holds = [&](const SliceKernel& kernel) {
    return (kernel.swap_ab ? problem.a.rows : plan.tile_n) <= kernel.rows_b;
  };
  return std::ranges::find_if(kSliceKernels, holds) - kSliceKernels.begin();
}

SliceLayout layout_for(const SlicePlan& plan, const GemmProblem& problem) {
  const auto [rows_b, swap_ab] = kSliceKernels.at(kernel_for(plan, problem));
  const auto tokens = static_cast<int>(round_up(problem.a.rows, 8));
  SliceLayout layout{};
  layout.k_tiles = static_cast<int>(ceil_div(problem.b.cols, plan.split_k * kTileK));
  layout.strips = ceil_div(swap_ab ? plan.tile_n : tokens, kStripRows);
  layout.weights = round_up(kSliceControlBytes + layout.k_tiles * (kSliceRowsA + rows_b) * 4, kSwizzleBytes);
  layout.k_tile_bytes = (plan.tile_n + tokens) * kTileK;
  // An MMA reads all its rows, whatever follows an operand's last.
  const int last_rows = swap_ab ? std::max(kSliceRowsA, plan.tile_n + rows_b) : plan.tile_n + kSliceRowsA;
  const int operand_bytes = (layout.k_tiles - 1) * layout.k_tile_bytes + last_rows * kTileK;
  const int sum_bytes =
      kSliceWarpgroups * round_up(rows_b, 8 * plan.split_k) * layout.strips * kStripRows * 4;
  layout.end = layout.weights + std::max(operand_bytes, sum_bytes);
  return layout;
}

size_t workspace_bytes(const SlicePlan& /*plan*/, const GemmProblem& problem) {
  return plan::input_bytes(problem.a, problem.a_scaling);
}

std::optional<SlicePlan> best_slice_plan(const GemmProblem& problem, const Device& device) {
  if (problem_obstacle(problem) != nullptr) return std::nullopt;
  const SlicePlan plan = complete({}, problem, device);
  return obstacle(plan, problem, device) == nullptr ? std::optional(plan) : std::nullopt;
}

std::optional<SlicePlan> choose_slice_plan(const GemmProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty()) {
    const auto plan = best_slice_plan(problem, device);
    const bool starts = plan && plan->split_k <= device.largest_cluster(problem.options);
    return starts && keeps_up(*plan, problem) ? plan : std::nullopt;
  }
  if (plan::first_word(text) != SlicePlan::kName) return std::nullopt;
  const SlicePlan plan = complete(plan::parse<SlicePlan>(text), problem, device);
  plan::require_serves(text, obstacle(plan, problem, device));
  return plan;
}

}  // namespace ng::sm90
