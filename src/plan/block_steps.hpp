// An MoE block as the calls that it is made of, and what they pass each other in the workspace.
#pragma once

#include <optional>

#include "core/routing.hpp"

namespace ng::plan {

// In order. They refer to the block that they were made from.
struct BlockSteps {
  RouterProblem router;  // has no columns if there is nothing to multiply
  RouteProblem route;
  std::optional<MoeProblem> shared;  // absent too if `routed` has taken it in
  MoeProblem routed;
  size_t bytes = 0;  // of the workspace; the layers take turns with what follows
};

// Whether the shared expert is so like the others that a layer can take it for one more of them.
bool shared_can_join(const BlockProblem& block);

// The logits are summed in `logit_parts`. Without a workspace, the steps serve only to be planned.
BlockSteps steps_of(const BlockProblem& block, int logit_parts, bool shared_joins, void* workspace);

}  // namespace ng::plan
