#include "plan/sm90_expert_plan.hpp"

namespace ng::sm90 {
namespace {

int stages_within(int bytes, KernelKind kind, int k) {
  return std::clamp((bytes - expert_shared_bytes(kind, k, 0)) / strip_stage_bytes(kind), kMinStripStages,
                    kMaxStripStages);
}

}  // namespace

ExpertPlan complete(ExpertPlan plan, const MoeProblem& problem, const Device& device) {
  const KernelKind kind = kind_for(problem);
  static_cast<StripKernels&>(plan) = strip_kernels_for(problem);
  plan::choose(plan.up_stages, stages_within(device.shared_bytes, kind, problem.hidden()));
  plan::choose(plan.down_stages, stages_within(device.shared_bytes, kind, problem.intermediate()));
  // A down CTA can start only on an SM that has finished with up. With few pairs some have at once, and their
  // loads would hold up the others.
  plan::choose(plan.pdl_trigger, problem.tokens() <= 2 ? 8 : 1024);
  return plan;
}

const char* obstacle(const ExpertPlan& plan, const MoeProblem& problem, const Device& device) {
  const KernelKind kind = kind_for(problem);
  if (problem.options.batch_invariant && needs_decoding(kind.format))
    return "it is batch_invariant only with FP8 weights and activations";
  if (const char* rule = strip_obstacle(plan, problem)) return rule;
  if (problem.tokens() * problem.top_k() > kMaxSortedPairs) return "tokens x top-k must be at most 256";
  if (std::max(expert_shared_bytes(kind, problem.hidden(), plan.up_stages),
               expert_shared_bytes(kind, problem.intermediate(), plan.down_stages)) > device.shared_bytes) {
    return "its stages, and eight rows of H and of I, must fit this GPU's shared memory";
  }
  if (static_cast<int64_t>(workspace_bytes(plan, problem)) > problem.workspace_limit())
    return "its activations must fit the workspace limit";
  return nullptr;
}

// Each pair's hidden activations in FP32 and its outputs in bf16, then a counter.
size_t workspace_bytes(const ExpertPlan& /*plan*/, const MoeProblem& problem) {
  return static_cast<size_t>(problem.tokens() * problem.top_k() *
                             (4 * problem.intermediate() + 2 * problem.hidden())) +
         16;
}

}  // namespace ng::sm90
