#include "plan/sm90_pair_plan.hpp"

namespace ng::sm90 {

PairPlan complete(PairPlan plan, const MoeProblem& problem, const Device& device) {
  const int ctas = device.ctas_for(problem.options);
  plan.up = find_kernel(problem.down.format, Family::kPairUp);
  plan.down = find_kernel(problem.down.format, Family::kPairDown);
  plan::choose(plan.up_stages, plan.up != nullptr ? plan.up->stages : kMinStripStages);
  plan::choose(plan.down_stages, plan.down != nullptr ? plan.down->stages : kMinStripStages);
  if (plan.strips == plan::kOpen) {
    plan.strips = 1;
    while (plan.strips < kMaxDownStrips && plan.down_ctas(problem) > ctas) plan.strips *= 2;
  }
  // The up CTAs drift apart as they run, so a longer run triggers earlier.
  const int64_t up_weights = std::min<int64_t>(problem.tokens(), kMaxDecodeTokens) * problem.top_k() * 2 *
                             problem.intermediate() * problem.hidden();
  const int64_t cta_stages = up_weights / (kConsumerWarps * kStripRows * kTileK) / ctas;
  plan::choose(plan.pdl_trigger, static_cast<int>(std::clamp<int64_t>(cta_stages / 6, 4, 10)));
  return plan;
}

const char* obstacle(const PairPlan& plan, const MoeProblem& problem, const Device& device) {
  const int ctas = device.ctas_for(problem.options);
  if (problem.options.batch_invariant) return "it cannot be batch_invariant";
  if (plan.up == nullptr || plan.down == nullptr) return "it has no kernels for this weight format";
  if (problem.tokens() > kMaxDecodeTokens) return "it takes at most 16 tokens";
  if (problem.tokens() * problem.top_k() > std::min(ctas, kMaxDecodePairs)) {
    return "tokens x top-k must be at most 128, and at most the SMs in use";
  }
  if (kScaleBlock % (plan.strips * kStripRows) != 0) return "strips must be 1, 2 or 4";
  if (plan.down_ctas(problem) > ctas || problem.hidden() > kMaxDecodeKTiles * kTileK) {
    return "H must be at most 16 x strips x the SMs in use";
  }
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
