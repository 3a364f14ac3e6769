// The router and the whole MoE block, as the back ends see them; narrowgauge.h says what they compute.
#pragma once

#include <optional>

#include "core/problem.hpp"

namespace ng {

inline constexpr int kMaxLogitParts = 4;
inline constexpr float kLinearSoftplus = 20.0F;  // beyond this, softplus(x) is x in FP32

// What a block's layers read. Each token has top_k slots, and then one for the shared expert.
struct LayerRouting {
  float* weights = nullptr;  // null outside a block
  int32_t* ids = nullptr;    // local, or -1
  View expert_map{};
  int experts = 0;  // local ones
  int shared_id = 0;
  View gate_logits{};  // in parts, like the logits; without them the shared expert's weight is 1
  View padding{};      // a byte for each token; unless it is 0, all the token's ids are -1

  [[nodiscard]] int8_t padding_of(int64_t token) const {
    return padding.present() ? static_cast<const int8_t*>(padding.data)[token * padding.col_stride]
                             : int8_t{0};
  }
};

// Any strides. The groups of `logits` are parts, which are added in order; several are always FP32.
struct RouteProblem {
  View logits, bias;
  View weights, ids;  // optional in a block
  int top_k = 1;
  ng_scoring scoring = NG_SOFTMAX;
  ng_group_scoring group_scoring = NG_GROUP_TOP2;
  bool renormalize = false;
  int groups = 1, top_groups = 1;
  float scale = 1.0F;
  View logit_bias{};
  LayerRouting layers{};

  // A plain softmax ranks by the logits, which stay distinct where their probabilities underflow.
  [[nodiscard]] bool ranks_logits() const { return scoring == NG_SOFTMAX && !bias.present() && groups == 1; }
};

// logits = x [weight; gate]^T, summed in FP32 over each of logits.groups parts of H. Either of the two may be
// absent. All rows are contiguous, and those of the inputs start on 16-byte boundaries.
struct RouterProblem {
  View x, weight, gate, logits;

  [[nodiscard]] NG_HOST_DEVICE int weight_rows() const {
    return weight.present() ? static_cast<int>(weight.rows) : 0;
  }
  [[nodiscard]] NG_HOST_DEVICE int columns() const { return weight_rows() + (gate.present() ? 1 : 0); }
};

// The layers have x, and the shapes of their routing. The routed one also has add, out and the options.
struct BlockProblem {
  RouterProblem router;
  RouteProblem route;  // without the logits' data, if the router makes them
  MoeProblem routed;
  std::optional<MoeProblem> shared;
};

}  // namespace ng
