#include "plan/sm90_gemv_plan.hpp"

namespace ng::sm90 {
namespace {

const char* obstacle(const GemvPlan& plan, const GemmProblem& problem, const Device& device) {
  if (kind_for(problem) != KernelKind{WeightFormat::kFp8, MmaType::kE4m3} ||
      problem.grouping != Grouping::kNone || problem.a.rows > 1 || problem.a.dtype == NG_E4M3)
    return "it needs a dense FP8 GEMM of one row that is still to be quantised";
  if (problem.options.batch_invariant || device.ctas_for(problem.options) < device.sms)
    return "it cannot be batch_invariant, or keep to max_sms";
  const Weights& weights = problem.b;
  if (promotes_by_row(weights)) return "it takes no weights in 1 x 128 groups";
  if (weights.rows % kStripRows != 0 || weights.cols % (4 * kTileK) != 0 || weights.row_stride >= 1 << 25)
    return "N must be a multiple of 16, K one of 512, and the weight rows' stride below 2^25";
  return plan.warps(problem) > kGemvWarps ? "K must be at most 4096 x depth" : nullptr;
}

// Of CTAs that the SMs' registers hold.
bool runs_in_one_wave(const GemvPlan& plan, const GemmProblem& problem, const Device& device) {
  constexpr int kLaneRegisters = 512, kSchedulers = 4;
  const int64_t ctas = ceil_div(problem.b.rows, kStripRows * device.sms);
  return ctas * plan.warps(problem) <= kLaneRegisters / gemv_registers(plan.depth) * kSchedulers;
}

// The more warps the better, as long as all run at once.
GemvPlan complete(GemvPlan plan, const GemmProblem& problem, const Device& device) {
  const GemvPlan one{1};
  const bool fits = one.warps(problem) <= kGemvWarps && runs_in_one_wave(one, problem, device);
  plan::choose(plan.depth, fits ? 1 : 2);
  return plan;
}

}  // namespace

std::optional<GemvPlan> best_gemv_plan(const GemmProblem& problem, const Device& device) {
  const GemvPlan plan = complete({}, problem, device);
  return obstacle(plan, problem, device) == nullptr ? std::optional(plan) : std::nullopt;
}

std::optional<GemvPlan> choose_gemv_plan(const GemmProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty()) {
    // A second wave would start only when the first had ended.
    const auto plan = best_gemv_plan(problem, device);
    return plan && runs_in_one_wave(*plan, problem, device) ? plan : std::nullopt;
  }
  if (plan::first_word(text) != GemvPlan::kName) return std::nullopt;
  const GemvPlan plan = complete(plan::parse<GemvPlan>(text), problem, device);
  plan::require_serves(text, obstacle(plan, problem, device));
  return plan;
}

}  // namespace ng::sm90
