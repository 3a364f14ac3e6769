// How the CPU back end runs a call: which instructions, how many rows at a time, in what workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/problem.hpp"

namespace ng::plan {

// A processor that runs one of these also runs the earlier ones.
enum class InstructionSet { kPortable, kAvx2, kAvx512 };

const char* name_of(InstructionSet instructions);

// The workspace of one pass, as byte offsets from its first cache-line boundary. Only ng_moe has the last
// three parts: a slot is one (token, choice) pair, and its rows are the slots that name an expert, sorted.
struct CpuLayout {
  static constexpr size_t kAlignment = 64;

  size_t tokens = 0;        // float [tokens, H or K]; tokens that differ by pair are in expert_out instead
  size_t hidden = 0;        // float [rows, I]
  size_t expert_out = 0;    // float [rows, H]
  size_t token_of_row = 0;  // int32 [rows]
  size_t row_of_slot = 0;   // int32 [slots]
  size_t bytes = 0;         // with room to reach that boundary

  template <class Element>
  static Element* part(void* workspace, size_t offset) {
    const size_t padding = -reinterpret_cast<uintptr_t>(workspace) % kAlignment;
    return reinterpret_cast<Element*>(static_cast<std::byte*>(workspace) + padding + offset);
  }
};

struct CpuPlan {
  InstructionSet instructions = InstructionSet::kPortable;
  int64_t pass_tokens = 0;  // 0 for an empty call
  CpuLayout layout;
};

// The plan that options.plan names, or else the fastest. Allocates nothing.
CpuPlan choose_cpu_plan(const GemmProblem& problem, InstructionSet best);
CpuPlan choose_cpu_plan(const MaskedMoeProblem& problem, InstructionSet best);
CpuPlan choose_cpu_plan(const MoeProblem& problem, InstructionSet best);

// Every plan's name, the chosen one first. The names are the same for every call and shape.
std::vector<std::string> list_cpu_plans(const Options& options, InstructionSet best);

}  // namespace ng::plan
