#include "plan/sm90_convert_plan.hpp"

#include "plan/activations.hpp"
#include "plan/sm90_time.hpp"

namespace ng::sm90 {
namespace {

constexpr int64_t kMostBytes = 31'000'000;  // within the promised workspace

// With fewer rows the time model need not be asked.
constexpr int kFewestRows = 4 * kTallTileM;

int64_t most_pass_rows(const Weights& weights) {
  return kMostBytes / (weights.cols + round_up(weights.cols / kTileK, kScaleBatch) * 4) / kFullTileM *
         kFullTileM;
}

const char* obstacle(const GemmProblem& problem) {
  if (kind_for(problem) != KernelKind{WeightFormat::kInt4G128, MmaType::kE4m3} ||
      problem.grouping != Grouping::kNone || scales_vary_along_k(plan::as_quantized(problem).a))
    return "it needs a dense GEMM of int4 in groups of 128, and FP8 tokens whose scales do not vary along K";
  if (!scales_vary_along_k(problem.b)) return "K must be over 128, or it would round in another order";
  // Where `out` starts is left to the call, since a query may not know.
  View out = problem.out;
  out.data = nullptr;
  if (problem.bias.present() || problem.add.present() || out.dtype == NG_FLOAT32 || !has_vector_rows(out))
    return "it takes no bias or add, and needs 16-bit outputs in rows of whole 16 bytes";
  return most_pass_rows(problem.b) == 0 ? "128 rows of weights must fit the workspace limit" : nullptr;
}

// As few passes as fit, of even size.
ConvertPlan complete(ConvertPlan plan, const Weights& weights) {
  const int64_t rows = std::max<int64_t>(weights.rows, 1);
  plan::choose(plan.pass_rows, round_up(even_part(rows, most_pass_rows(weights)), kFullTileM));
  return plan;
}

bool is_fastest(const ConvertPlan& plan, const GemmProblem& given, const Device& device) {
  const GemmProblem problem = plan::as_quantized(given);
  return estimate_time(plan, problem, device) < estimate_time(choose_plan(given, device), problem, device);
}

}  // namespace

std::optional<ConvertPlan> best_convert_plan(const GemmProblem& problem) {
  return obstacle(problem) == nullptr ? std::optional(complete({}, problem.b)) : std::nullopt;
}

std::optional<ConvertPlan> choose_convert_plan(const GemmProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty()) {
    if (problem.a.rows < kFewestRows || is_empty(problem)) return std::nullopt;
    const auto plan = best_convert_plan(problem);
    return plan && is_fastest(*plan, problem, device) ? plan : std::nullopt;
  }
  if (plan::first_word(text) != ConvertPlan::kName) return std::nullopt;
  const auto plan = plan::parse<ConvertPlan>(text);
  const char* rule = obstacle(problem);
  if (rule == nullptr && plan.pass_rows != plan::kOpen &&
      (plan.pass_rows % kFullTileM != 0 || plan.pass_rows > most_pass_rows(problem.b)))
    rule = "pass must be a multiple of 128, and fit the workspace limit";
  plan::require_serves(text, rule);
  return complete(plan, problem.b);
}

GemmProblem swapped_pass(const ConvertPlan& plan, const GemmProblem& problem, int64_t first, void* memory) {
  const int64_t rows = std::min<int64_t>(plan.pass_rows, problem.b.rows - first);
  GemmProblem swapped = problem;
  swapped.a = plan::grouped_rows(1, rows, problem.b.cols, memory);
  swapped.a_scaling = {};
  swapped.b = {problem.a, WeightFormat::kFp8};
  swapped.out.cols = rows;
  if (first > 0 && problem.out.data != nullptr)
    swapped.out.data = static_cast<std::byte*>(problem.out.data) + bytes_of(problem.out.dtype, first);
  swapped.options.plan = {};
  return swapped;
}

size_t converted_offset(const GemmProblem& problem) {
  return round_up(plan::input_bytes(problem.a, problem.a_scaling), size_t{256});
}

size_t workspace_bytes(const ConvertPlan& plan, const GemmProblem& problem) {
  if (is_empty(problem)) return 0;
  return converted_offset(problem) + plan::hidden_bytes(swapped_pass(plan, problem, 0, nullptr).a);
}

}  // namespace ng::sm90
