#include "plan/sm90_lean_plan.hpp"

namespace ng::sm90 {
namespace {

using plan::choose;

// Beyond these, the GEMM kernel's quicker main loop outweighs its slower start. Every CTA reads all the
// tokens.
constexpr int64_t kMostCtaWeightBytes = 256 << 10;
constexpr int64_t kMostTokenBytes = 64 << 10;

int k_tiles_of(const GemmProblem& problem) { return static_cast<int>(ceil_div(problem.b.cols, kTileK)); }

// The rule that keeps every plan of this kind from serving a problem, or null.
const char* problem_obstacle(const GemmProblem& problem) {
  if (problem.grouping != Grouping::kNone || problem.a.rows > kMaxLeanRows)
    return "it needs a dense GEMM of at most 32 rows";
  if (problem.b.format != WeightFormat::kFp8 || problem.b.scales.dtype != NG_FLOAT32 || problem.weight_only())
    return "it needs FP8 weights with FP32 scales, and FP8 activations";
  return problem.options.batch_invariant ? "it cannot be batch_invariant" : nullptr;
}

const char* obstacle(const LeanPlan& plan, const GemmProblem& problem, const Device& device) {
  if (plan.warps() > kLeanWarps) return "strips x split_k must be at most 16";
  if (plan.ctas(problem) > device.ctas_for(problem.options))
    return "its CTAs must not outnumber the SMs in use";
  if (layout_for(plan, problem).end > device.shared_bytes)
    return "its stages and the tokens must fit this GPU's shared memory";
  return nullptr;
}

LeanPlan complete(LeanPlan plan, const GemmProblem& problem, const Device& device) {
  const int k_tiles = k_tiles_of(problem);
  const int64_t strips = ceil_div(problem.b.rows, kStripRows * device.ctas_for(problem.options));
  choose(plan.strips, static_cast<int>(std::clamp<int64_t>(strips, 1, kLeanWarps)));
  choose(plan.split_k, std::min(kLeanWarps / plan.strips, k_tiles));
  choose(plan.prefetch, static_cast<int>(std::min<int64_t>(
                            k_tiles, kMostCtaWeightBytes / (int64_t{plan.strips} * kLeanStageBytes))));
  if (plan.stages == plan::kOpen) {
    plan.stages = std::min(ceil_div(k_tiles, plan.split_k), kMaxLeanStages - 1);
    while (plan.stages > 1 && layout_for(plan, problem).end > device.shared_bytes) --plan.stages;
  }
  return plan;
}

bool is_small(const LeanPlan& plan, const GemmProblem& problem) {
  return int64_t{plan.strips} * kStripRows * problem.b.cols <= kMostCtaWeightBytes &&
         bytes_of(problem.a.dtype, problem.a.rows * problem.a.cols) <= kMostTokenBytes;
}

}  // namespace

LeanLayout layout_for(const LeanPlan& plan, const GemmProblem& problem) {
  const int k_tiles = k_tiles_of(problem), rows = static_cast<int>(problem.a.rows);
  const int stages = plan.warps() * plan.stages, groups = problem.a.dtype == NG_E4M3 ? 0 : rows * k_tiles;
  LeanLayout layout{};
  layout.weight_scales = stages * kLeanStageBytes;
  layout.tokens = round_up(layout.weight_scales + stages * kStripRows * 4, kTileK);
  layout.token_pitch = k_tiles * kTileK + kTileK / 2;  // so that two rows' halves meet no bank twice
  layout.token_scales = round_up(layout.tokens + rows * layout.token_pitch, kTileK);
  layout.stored = layout.token_scales + k_tiles * kMaxLeanRows * 4;
  layout.amaxes = layout.stored + groups * 2 * kTileK;
  layout.end = layout.amaxes + groups * 4;
  return layout;
}

std::optional<LeanPlan> best_lean_plan(const GemmProblem& problem, const Device& device) {
  if (problem_obstacle(problem) != nullptr) return std::nullopt;
  const LeanPlan plan = complete({}, problem, device);
  return obstacle(plan, problem, device) == nullptr ? std::optional(plan) : std::nullopt;
}

std::optional<LeanPlan> choose_lean_plan(const GemmProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty()) {
    static const bool off = std::getenv("NG_NO_LEAN") != nullptr;  // TEMPORARY
    if (off) return std::nullopt;                                  // TEMPORARY
    const std::optional<LeanPlan> best = best_lean_plan(problem, device);
    return best && is_small(*best, problem) ? best : std::nullopt;
  }
  if (plan::first_word(text) != LeanPlan::kName) return std::nullopt;
  LeanPlan plan = plan::parse<LeanPlan>(text);
  const char* rule = problem_obstacle(problem);
  if (rule == nullptr) {
    plan = complete(plan, problem, device);
    rule = obstacle(plan, problem, device);
  }
  require(rule == nullptr, "options.plan is \"", text, "\", which cannot serve this call: ", rule);
  return plan;
}

}  // namespace ng::sm90
