#include "plan/sm90_lean_plan.hpp"

#include <utility>

#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

// Up to this, the kernel's quick start outweighs its slow main loop.
constexpr int64_t kMostCtaWeightBytes = 120 << 10;
constexpr int kMostWeightOnlyRows = 8;

int stages_along_k(const Weights& weights) {
  return static_cast<int>(ceil_div(weights.cols, lean_stage_k(weights.format)));
}

// The fewest that cover N with one CTA on each SM.
int64_t strips_for(const GemmProblem& problem, const Device& device) {
  return std::max<int64_t>(ceil_div(problem.b.rows, kStripRows * device.ctas_for(problem.options)), 1);
}

// The table's size if it has none.
size_t kernel_for(const GemmProblem& problem) {
  const auto serves = [&](const LeanKernel& kernel) {
    return kernel.format == problem.b.format && kernel.tokens == problem.mma_type() &&
           problem.a.rows <= kernel.rows;
  };
  return std::ranges::find_if(kLeanKernels, serves) - kLeanKernels.begin();
}

// The rule that keeps every plan of this kind from serving a problem, or null.
const char* problem_obstacle(const GemmProblem& problem) {
  if (problem.grouping != Grouping::kNone || kernel_for(problem) == kLeanKernels.size())
    return "it needs a dense GEMM of at most 16 rows, or 32 in FP8 throughout, and takes no MXFP8 or int8";
  const Weights& weights = problem.b;
  if (scales_vary_along_k(weights) &&
      (weights.scales.col_stride != 1 || (weights.zeros && weights.zeros->col_stride != 1)))
    return "a row's scales and zero points must be contiguous";
  return problem.options.batch_invariant ? "it cannot be batch_invariant" : nullptr;
}

const char* obstacle(const LeanPlan& plan, const GemmProblem& problem, const Device& device) {
  if (plan.warps() > kLeanWarps) return "strips x split_k must be at most 16";
  if (plan.ctas(problem) > device.ctas_for(problem.options))
    return "its CTAs must not outnumber the SMs in use";
  if (layout_for(plan, problem).end > device.shared_bytes)
    return "its stages, the scales and the tokens must fit this GPU's shared memory";
  return nullptr;
}

LeanPlan complete(LeanPlan plan, const GemmProblem& problem, const Device& device) {
  const int along_k = stages_along_k(problem.b);
  plan.kernel = kernel_for(problem);
  choose(plan.strips, static_cast<int>(std::min<int64_t>(strips_for(problem, device), kLeanWarps)));
  choose(plan.split_k, std::min(kLeanWarps / plan.strips, along_k));
  choose(plan.prefetch, 0);  // the tokens would queue behind it
  if (plan.stages == plan::kOpen) {
    plan.stages = std::min(ceil_div(along_k, plan.split_k), kMaxLeanStages - 1);
    while (plan.stages > 1 && layout_for(plan, problem).end > device.shared_bytes) --plan.stages;
  }
  return plan;
}

// Every CTA reads and quantises all the tokens, so beside the GEMM kernel it pays only for one, which would
// otherwise need a kernel to quantise it, or for a few that stay as they are.
bool is_fastest(const GemmProblem& problem, const Device& device) {
  if (problem.weight_only() && !has_kernels(kind_for(problem), problem.b, problem.options))
    return true;  // or it would be portable
  const bool keeps_up = problem.weight_only() && problem.b.dtype == NG_INT4;
  return problem.a.rows <= (problem.weight_only() ? kMostWeightOnlyRows : 1) && problem.a.dtype != NG_E4M3 &&
         (keeps_up || bytes_of(problem.b.dtype, strips_for(problem, device) * kStripRows * problem.b.cols) <=
                          kMostCtaWeightBytes);
}

// Room for a row that starts anywhere in a word. An odd number of words keeps rows in different banks.
int pitch_for(const Scales& scales, const Weights& weights, int k_tiles) {
  const int64_t groups = scales_vary_along_k(weights) || is_group_scaled(weights.format)
                             ? k_tiles * scales_in_k_tile(weights.format)
                             : 1;
  return static_cast<int>(ceil_div(bytes_of(scales.dtype, groups) + 3, 4) | 1) * 4;
}

}  // namespace

LeanLayout layout_for(const LeanPlan& plan, const GemmProblem& problem) {
  const Weights& weights = problem.b;
  const int rows = static_cast<int>(problem.a.rows), token_bytes = problem.weight_only() ? 2 : 1;
  LeanLayout layout{};
  layout.k_tiles = stages_along_k(weights) * lean_stage_k(weights.format) / kTileK;
  const int groups = problem.a.dtype == NG_E4M3 || problem.weight_only() ? 0 : rows * layout.k_tiles;
  layout.token_pitch =
      (layout.k_tiles * kTileK + 32) * token_bytes;  // padded, so that loads meet no bank twice
  layout.scale_pitch = pitch_for(weights.scales, weights, layout.k_tiles);
  layout.zero_pitch = weights.zeros ? pitch_for(*weights.zeros, weights, layout.k_tiles) : 0;

  layout.end = plan.warps() * plan.stages * kLeanStageBytes;
  const auto take = [&](int bytes) { return std::exchange(layout.end, layout.end + round_up(bytes, 128)); };
  layout.tokens = take(rows * layout.token_pitch);
  layout.token_scales = take(problem.weight_only() ? 0 : layout.k_tiles * kMaxLeanRows * 4);
  layout.stored = take(groups * 2 * kTileK);
  layout.amaxes = take(groups * 4);
  layout.scales = take(plan.strips * kStripRows * layout.scale_pitch);
  layout.zeros = take(plan.strips * kStripRows * layout.zero_pitch);
  return layout;
}

std::optional<LeanPlan> best_lean_plan(const GemmProblem& problem, const Device& device) {
  if (problem_obstacle(problem) != nullptr) return std::nullopt;
  const LeanPlan plan = complete({}, problem, device);
  return obstacle(plan, problem, device) == nullptr ? std::optional(plan) : std::nullopt;
}

std::optional<LeanPlan> choose_lean_plan(const GemmProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty()) return is_fastest(problem, device) ? best_lean_plan(problem, device) : std::nullopt;
  if (plan::first_word(text) != LeanPlan::kName) return std::nullopt;
  auto plan = plan::parse<LeanPlan>(text);
  const char* rule = problem_obstacle(problem);
  if (rule == nullptr) {
    plan = complete(plan, problem, device);
    rule = obstacle(plan, problem, device);
  }
  plan::require_serves(text, rule);
  return plan;
}

}  // namespace ng::sm90
