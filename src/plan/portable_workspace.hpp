// What the portable kernels keep in a call's workspace.
#pragma once

#include "plan/portable_plan.hpp"

namespace ng::portable {

// The FP32 accumulators that the parts of split-K leave: [part][row of any group][weight row, padded to
// tiles].
int64_t part_columns(const GemmProblem& problem, bool gated);
size_t parts_bytes(const GemmProblem& problem, bool gated, int split_k);

// Byte offsets. A call leaves out what it does not need.
struct Workspace {
  size_t parts = 0, tokens = 0, hidden = 0;
  size_t sort = 0, offsets = 0, pair_rows = 0, row_tokens = 0, expert_outputs = 0;
  size_t bytes = 0;
};

Workspace workspace_for(const GemmPlan& plan, const GemmProblem& problem);
Workspace workspace_for(const LayerPlan& plan, const MaskedMoeProblem& problem);
Workspace workspace_for(const MoePlan& plan, const MoeProblem& problem);

template <class Plan, class Problem>
size_t workspace_bytes(const Plan& plan, const Problem& problem) {
  return workspace_for(plan, problem).bytes;
}

// The GEMMs of one pass over some tokens, with a row for each pair. They have shapes but no data.
struct PassGemms {
  GemmProblem up, down;
};

PassGemms pass_gemms(const MoeProblem& problem, int64_t tokens);

}  // namespace ng::portable
