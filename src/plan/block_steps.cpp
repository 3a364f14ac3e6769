#include "plan/block_steps.hpp"

#include <tuple>

namespace ng::plan {
namespace {

constexpr int kAlignment = 256;

// All that a plan or a kernel takes from the routed experts and applies to the shared one too.
auto layout_of(const Weights& weights) {
  const Scales& scales = weights.scales;
  return std::tuple(weights.format, weights.rows, weights.cols, scales.dtype, scales.block_rows,
                    scales.block_cols, scales.row_stride, scales.col_stride);
}

auto arithmetic_of(const Experts& experts) {
  const auto& [kind, limit, alpha, beta, limit_after, gated] = experts.activation;
  return std::tuple(kind, limit, alpha, beta, limit_after, gated, experts.interleaved,
                    experts.token_scaling.per_group);
}

bool is_plain(const Experts& experts) {
  return !experts.weight_only() && !experts.token_scaling.static_scale.present() &&
         !experts.hidden_scale.present() && !experts.gate_up_bias.present() && !experts.down_bias.present();
}

class Parts {
 public:
  explicit Parts(void* workspace) : start_(static_cast<std::byte*>(workspace)) {}

  View take(ng_format dtype, int64_t groups, int64_t rows, int64_t cols) {
    void* data = start_ == nullptr ? nullptr : start_ + bytes_;
    bytes_ += round_up(bytes_of(dtype, groups * rows * cols), kAlignment);
    return {data, dtype, groups, rows, cols, rows * cols, cols};
  }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  std::byte* start_;
  size_t bytes_ = 0;
};

View columns_of(View view, int64_t first, int64_t count) {
  if (view.data != nullptr) view.data = static_cast<std::byte*>(view.data) + bytes_of(view.dtype, first);
  view.cols = count;
  return view;
}

}  // namespace

bool shared_can_join(const BlockProblem& block) {
  if (!block.shared) return false;
  const MoeProblem &routed = block.routed, &shared = *block.shared;
  if (routed.experts() == kMaxExperts || routed.top_k() == kMaxTopK) return false;
  if (routed.weight_on_input && block.router.gate.present()) return false;
  return is_plain(routed) && is_plain(shared) && arithmetic_of(routed) == arithmetic_of(shared) &&
         layout_of(routed.gate_up) == layout_of(shared.gate_up) &&
         layout_of(routed.down) == layout_of(shared.down);
}

BlockSteps steps_of(const BlockProblem& block, int logit_parts, bool shared_joins, void* workspace) {
  BlockSteps steps{block.router, block.route, std::nullopt, block.routed};
  MoeProblem& routed = steps.routed;
  LayerRouting& layers = steps.route.layers;
  const int64_t tokens = routed.tokens();
  const int top_k = routed.top_k();
  Parts parts(workspace);

  const View logits = steps.router.logits =
      parts.take(NG_FLOAT32, logit_parts, tokens, block.router.columns());
  if (block.router.weight.present()) steps.route.logits = columns_of(logits, 0, block.router.weight_rows());
  if (block.router.gate.present()) layers.gate_logits = columns_of(logits, block.router.weight_rows(), 1);

  const View weights = parts.take(NG_FLOAT32, 1, tokens, top_k + 1),
             ids = parts.take(NG_INT32, 1, tokens, top_k + 1);
  layers.weights = static_cast<float*>(weights.data);
  layers.ids = static_cast<int32_t*>(ids.data);
  routed.weights = shared_joins ? weights : columns_of(weights, 0, top_k);
  routed.ids = shared_joins ? ids : columns_of(ids, 0, top_k);

  if (block.shared && shared_joins) {
    layers.shared_id = routed.experts();
    routed.shared = &*block.shared;
    routed.gate_up.groups = routed.down.groups = layers.shared_id + 1;
  } else if (block.shared) {
    MoeProblem& shared = steps.shared.emplace(*block.shared);
    shared.weights = columns_of(weights, top_k, 1);
    shared.ids = columns_of(ids, top_k, 1);
    shared.options = routed.options;
    shared.options.expected_rows = 0;
    shared.options.plan = {};
    shared.add = routed.add;
    routed.add = shared.out = parts.take(routed.out.dtype, 1, tokens, routed.hidden());
  }
  steps.bytes = parts.bytes();
  return steps;
}

}  // namespace ng::plan
