// How the CPU back end runs an MoE layer: which instructions, how many tokens at a time, in what workspace.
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

// The workspace of one pass, as byte offsets from its first cache-line boundary. A slot is one (token,
// choice) pair; rows are the slots that name an expert, sorted by expert.
struct CpuMoeLayout {
  static constexpr size_t kAlignment = 64;

  size_t tokens = 0;        // float [tokens, H]
  size_t hidden = 0;        // float [rows, I]
  size_t expert_out = 0;    // float [rows, H]
  size_t token_of_row = 0;  // int32 [rows]
  size_t row_of_slot = 0;   // int32 [slots]
  size_t bytes = 0;         // with room to reach that boundary
};

struct CpuMoePlan {
  InstructionSet instructions = InstructionSet::kPortable;
  int64_t pass_tokens = 0;
  CpuMoeLayout layout;
};

// The plan that options.plan names, or else the fastest. Allocates nothing.
CpuMoePlan choose_cpu_moe_plan(const MoeProblem& problem, InstructionSet best);

// Every plan's name, the chosen one first. A name does not depend on the shapes.
std::vector<std::string> list_cpu_moe_plans(const MoeProblem& problem, InstructionSet best);

}  // namespace ng::plan
