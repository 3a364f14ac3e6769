#include "plan/sm90_pair_plan.hpp"

namespace ng::sm90 {
namespace {

int down_blocks(const MoeProblem& problem, int groups) {
  return ceil_div(problem.hidden(), groups * kStripRows);
}

}  // namespace

PairPlan complete(PairPlan plan, const MoeProblem& problem, const Device& device) {
  int groups = 1;
  while (groups < kMaxColumnGroups && down_blocks(problem, groups) > device.blocks_for(problem.options))
    groups *= 2;
  plan::choose(plan.groups, groups);
  plan::choose(plan.up_stages, problem.down.format == NG_INT4 ? 8 : 4);
  plan::choose(plan.down_stages, problem.down.format == NG_INT4 ? kMaxStripStages : 8);
  // The up blocks drift apart as they run, so a longer run hands over earlier.
  const int64_t up_weights = std::min<int64_t>(problem.tokens(), kMaxDecodeTokens) * problem.top_k() * 2 *
                             problem.intermediate() * problem.hidden();
  const int64_t block_stages = up_weights / strip_stage_bytes(NG_E4M3) / device.blocks_for(problem.options);
  plan::choose(plan.handover, static_cast<int>(std::clamp<int64_t>(block_stages / 6, 4, 10)));
  return plan;
}

const char* obstacle(const PairPlan& plan, const MoeProblem& problem, const Device& device) {
  const int blocks = device.blocks_for(problem.options);
  if (problem.options.batch_invariant) return "it cannot be batch_invariant";
  if (has_half_groups(problem.down)) return "it takes no int4 groups of 64";
  if (problem.tokens() > kMaxDecodeTokens) return "it takes at most 16 tokens";
  if (problem.tokens() * problem.top_k() > std::min(blocks, kMaxDecodePairs)) {
    return "tokens x top-k must be at most 128, and at most the SMs in use";
  }
  if (kScaleBlock % (plan.groups * kStripRows) != 0) return "groups must be 1, 2 or 4";
  if (down_blocks(problem, plan.groups) > blocks || problem.hidden() > kMaxDecodeBlocks * kScaleBlock) {
    return "H must be at most 16 x groups x the SMs in use";
  }
  if (problem.intermediate() > kMaxDecodeChannels) return "I must be at most 32768";
  if (std::max(pair_up_shared_bytes(problem.down.format, problem.hidden(), plan.up_stages),
               pair_down_shared_bytes(problem.down.format, plan.down_stages)) > device.shared_bytes) {
    return "its stages must fit this GPU's shared memory";
  }
  if (static_cast<int64_t>(workspace_bytes(plan, problem)) > problem.workspace_limit()) {
    return "its activations must fit the workspace limit";
  }
  return nullptr;
}

size_t workspace_bytes(const PairPlan& /*plan*/, const MoeProblem& problem) {
  return static_cast<size_t>(problem.tokens() * problem.top_k() * problem.intermediate()) * sizeof(float);
}

}  // namespace ng::sm90
