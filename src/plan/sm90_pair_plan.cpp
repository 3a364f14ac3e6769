#include "plan/sm90_pair_plan.hpp"

namespace ng::sm90 {
namespace {

bool has_plain_tables(const Weights& weights) {
  const auto is_plain = [&](const Scales& table) {
    const int64_t most =
        std::max({std::abs(table.group_stride), std::abs(table.row_stride), std::abs(table.col_stride)});
    return most < 1 << 28 && (scales_in_k_tile(weights.format) == 1 || table.block_cols >= weights.cols ||
                              table.col_stride == 1);
  };
  return is_plain(weights.scales) && (!weights.zeros || is_plain(*weights.zeros)) &&
         (!weights.global_scales || is_plain(*weights.global_scales));
}

}  // namespace

StripKernels strip_kernels_for(const MoeProblem& problem) {
  const KernelKind kind = kind_for(problem);
  return {find_kernel(kind, Family::kDecodeUp), find_kernel(kind.of_down(), Family::kDecodeDown)};
}

const char* strip_obstacle(const StripKernels& kernels, const MoeProblem& problem) {
  if (kernels.up == nullptr || kernels.down == nullptr) return "it has no kernels for this weight format";
  if (!has_plain_tables(problem.gate_up) || !has_plain_tables(problem.down))
    return "it needs a row's scales to be contiguous, and their strides below 2^28";
  return nullptr;
}

PairPlan complete(PairPlan plan, const MoeProblem& problem, const Device& device) {
  const int ctas = device.ctas_for(problem.options);
  const KernelKind kind = kind_for(problem);
  static_cast<StripKernels&>(plan) = strip_kernels_for(problem);
  plan::choose(plan.up_stages, plan.up != nullptr ? plan.up->stages : kMinStripStages);
  plan::choose(plan.down_stages, plan.down != nullptr ? plan.down->stages : kMinStripStages);
  if (plan.strips == plan::kOpen) {
    plan.strips = 1;
    while (plan.strips < kMaxDownStrips && plan.down_ctas(problem) > ctas) plan.strips *= 2;
  }
  // The up CTAs drift apart as they run, so a longer run triggers earlier. Stages of 4-bit weights are short.
  const int64_t up_weights = std::min<int64_t>(problem.tokens(), kMaxDecodeTokens) * problem.top_k() * 2 *
                             problem.intermediate() * problem.hidden();
  const int64_t cta_stages = up_weights / (kConsumerWarps * kStripRows * kTileK) / ctas;
  const auto trigger = static_cast<int>(std::clamp<int64_t>(cta_stages / 6, 4, 10));
  plan::choose(plan.pdl_trigger, info_of(kind.format).bits < 8 ? 10 : trigger);
  return plan;
}

const char* obstacle(const PairPlan& plan, const MoeProblem& problem, const Device& device) {
  const int ctas = device.ctas_for(problem.options);
  if (problem.options.batch_invariant) return "it cannot be batch_invariant";
  if (const char* rule = strip_obstacle(plan, problem)) return rule;
  if (problem.tokens() > plan.down->max_tile_m())
    return "it takes at most 16 tokens, or 8 beside groups under 128 or 16-bit activations";
  if (problem.tokens() * problem.top_k() > std::min(ctas, kMaxDecodePairs)) {
    return "tokens x top-k must be at most 128, and at most the SMs in use";
  }
  if (kScaleBlock % (plan.strips * kStripRows) != 0) return "strips must be 1, 2 or 4";
  if (plan.down_ctas(problem) > ctas || problem.hidden() > kMaxDecodeKTiles * kTileK) {
    return "H must be at most 16 x strips x the SMs in use";
  }
  if (std::max(pair_up_shared_bytes(plan.up->kind(), problem.hidden(), plan.up_stages),
               pair_down_shared_bytes(plan.down->kind(), plan.down_stages)) > device.shared_bytes) {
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
