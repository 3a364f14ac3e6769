#include "plan/cpu_plan.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/error.hpp"

namespace ng::plan {
namespace {

struct Variant {
  std::string_view name;
  InstructionSet instructions;
  bool short_passes;  // a third of the tokens at a time: less workspace, the same bits
};

// Fastest first.
constexpr std::array<Variant, 6> kVariants{{
    {"cpu avx512", InstructionSet::kAvx512, false},
    {"cpu avx512 short-passes", InstructionSet::kAvx512, true},
    {"cpu avx2", InstructionSet::kAvx2, false},
    {"cpu avx2 short-passes", InstructionSet::kAvx2, true},
    {"cpu portable", InstructionSet::kPortable, false},
    {"cpu portable short-passes", InstructionSet::kPortable, true},
}};

// With this many rows for each expert, decoding its weights again in the next pass costs next to nothing.
constexpr int64_t kAmpleRowsPerExpert = 384;

const Variant& choose_variant(std::string_view forced, InstructionSet best) {
  for (const Variant& variant : kVariants) {
    if (variant.instructions <= best && (forced.empty() || forced == variant.name)) return variant;
  }
  std::string choices;
  for (const Variant& variant : kVariants) {
    if (variant.instructions <= best) choices += concat(choices.empty() ? "\"" : ", \"", variant.name, "\"");
  }
  fail(NG_INVALID_ARGUMENT, "plan is \"", forced, "\"; on this CPU it must be one of ", choices);
}

CpuMoeLayout lay_out(const MoeProblem& problem, int64_t tokens) {
  if (tokens == 0) return {};
  size_t used = 0;
  const auto take_words = [&used](int64_t count) {
    const size_t start = used;
    used += round_up(static_cast<size_t>(count) * 4, CpuMoeLayout::kAlignment);
    return start;
  };
  const int64_t slots = tokens * problem.top_k();
  return {.tokens = take_words(tokens * problem.hidden()),
          .hidden = take_words(slots * problem.intermediate()),
          .expert_out = take_words(slots * problem.hidden()),
          .token_of_row = take_words(slots),
          .row_of_slot = take_words(slots),
          .bytes = used + CpuMoeLayout::kAlignment};
}

int64_t longest_pass(const MoeProblem& problem) {
  // Padding is counted for every token here, so the pass is sure to fit.
  const int64_t fitting = problem.workspace_limit() / static_cast<int64_t>(lay_out(problem, 1).bytes);
  const int64_t ample = ceil_div(kAmpleRowsPerExpert * problem.experts(), problem.top_k());
  return std::min({problem.tokens(), std::max<int64_t>(fitting, 1), ample});
}

}  // namespace

const char* name_of(InstructionSet instructions) {
  constexpr std::array kNames{"portable", "avx2", "avx512"};
  return kNames[static_cast<size_t>(instructions)];
}

CpuMoePlan choose_cpu_moe_plan(const MoeProblem& problem, InstructionSet best) {
  const Variant& variant = choose_variant(problem.options.plan, best);
  const int64_t pass_tokens = ceil_div(longest_pass(problem), variant.short_passes ? 3 : 1);
  return {variant.instructions, pass_tokens, lay_out(problem, pass_tokens)};
}

std::vector<std::string> list_cpu_moe_plans(const MoeProblem& problem, InstructionSet best) {
  const Variant& chosen = choose_variant(problem.options.plan, best);
  std::vector<std::string> names{std::string(chosen.name)};
  for (const Variant& variant : kVariants) {
    if (variant.instructions <= best && &variant != &chosen) names.emplace_back(variant.name);
  }
  return names;
}

}  // namespace ng::plan
