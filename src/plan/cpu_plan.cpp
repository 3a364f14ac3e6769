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

// For the calls whose rows arrive sorted, where a short pass costs only one more reading of a group's
// weights.
constexpr int64_t kSortedPassBytes = int64_t{16} << 20;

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

// How many 32-bit words of each part of a CpuLayout one token takes.
struct TokenWords {
  int64_t tokens = 0, hidden = 0, expert_out = 0, slots = 0;
};

CpuLayout lay_out(const TokenWords& words, int64_t tokens) {
  if (tokens == 0) return {};
  size_t used = 0;
  const auto take = [&](int64_t words_per_token) {
    const size_t start = used;
    used += round_up(static_cast<size_t>(tokens * words_per_token) * 4, CpuLayout::kAlignment);
    return start;
  };
  return {.tokens = take(words.tokens),
          .hidden = take(words.hidden),
          .expert_out = take(words.expert_out),
          .token_of_row = take(words.slots),
          .row_of_slot = take(words.slots),
          .bytes = used + CpuLayout::kAlignment};
}

// Passes of at most `most_tokens`, within `most_bytes` unless one token needs more.
CpuPlan make_plan(const Options& options, InstructionSet best, const TokenWords& words, int64_t most_tokens,
                  int64_t most_bytes) {
  const Variant& variant = choose_variant(options.plan, best);
  // Padding is counted for every token here, so the pass is sure to fit.
  const int64_t fitting = most_bytes / static_cast<int64_t>(lay_out(words, 1).bytes);
  const int64_t longest = std::min(most_tokens, std::max<int64_t>(fitting, 1));
  const int64_t pass_tokens = ceil_div(longest, variant.short_passes ? 3 : 1);
  return {variant.instructions, pass_tokens, lay_out(words, pass_tokens)};
}

}  // namespace

const char* name_of(InstructionSet instructions) {
  constexpr std::array kNames{"portable", "avx2", "avx512"};
  return kNames[static_cast<size_t>(instructions)];
}

CpuPlan choose_cpu_plan(const GemmProblem& problem, InstructionSet best) {
  const int64_t rows = problem.out.present() ? problem.a.groups * problem.a.rows : 0;
  return make_plan(problem.options, best, {.tokens = problem.a.cols}, rows, kSortedPassBytes);
}

CpuPlan choose_cpu_plan(const MaskedMoeProblem& problem, InstructionSet best) {
  return make_plan(problem.options, best, {.tokens = problem.hidden(), .hidden = problem.intermediate()},
                   problem.x.groups * problem.x.rows, kSortedPassBytes);
}

CpuPlan choose_cpu_plan(const MoeProblem& problem, InstructionSet best) {
  const int64_t top_k = problem.top_k();
  const TokenWords words{problem.has_tokens_by_pair() ? 0 : problem.hidden(), top_k * problem.intermediate(),
                         top_k * problem.hidden(), top_k};
  const int64_t ample = ceil_div(kAmpleRowsPerExpert * problem.experts(), top_k);
  return make_plan(problem.options, best, words, std::min(problem.tokens(), ample),
                   problem.workspace_limit());
}

std::vector<std::string> list_cpu_plans(const Options& options, InstructionSet best) {
  const Variant& chosen = choose_variant(options.plan, best);
  std::vector<std::string> names{std::string(chosen.name)};
  for (const Variant& variant : kVariants) {
    if (variant.instructions <= best && &variant != &chosen) names.emplace_back(variant.name);
  }
  return names;
}

}  // namespace ng::plan
