// An activation, in the form that a kernel evaluates (activation.cuh).
#pragma once

#include <limits>

#include "core/problem.hpp"

namespace ng::gpu {

// A kernel unrolls each of these over all its accumulators, so activations share them where they can.
enum class Formula {
  kSwiglu,  // the usual case, without the steps that it does not need
  kRamp,    // gate x logistic2(gate x (linear + cubic x gate^2)), or max(gate, 0)^2
  kErf,
  kSitu,
};

struct Gate {
  static constexpr float kLog2E = 1.4426950408889634F;
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  Formula formula = Formula::kSwiglu;
  float limit_before = kNoLimit, limit_after = kNoLimit;
  float up_least = -kNoLimit, up_most = kNoLimit;  // both 1 where there is no up
  float linear = -kLog2E, cubic = 0.0F, up_shift = 0.0F;
  bool rectifies = false;
  float gate_bound = 1.0F, up_bound = 1.0F, inverse_gate_bound = 1.0F, inverse_up_bound = 1.0F;  // of SiTU

  Gate() = default;
  explicit Gate(const Activation& activation)
      : formula(Formula::kRamp),
        up_least(activation.gated ? -activation.limit : 1.0F),
        up_most(activation.gated ? activation.limit : 1.0F) {
    (activation.limit_after ? limit_after : limit_before) = activation.limit;
    switch (activation.kind) {
      case ActivationKind::kSilu:
        if (activation.gated && !activation.limit_after) formula = Formula::kSwiglu;
        break;
      case ActivationKind::kGelu:
        formula = Formula::kErf;
        break;
      case ActivationKind::kGeluTanh:
        linear = -2 * 0.7978845608028654F * kLog2E;
        cubic = linear * 0.044715F;
        break;
      case ActivationKind::kRelu2:
        rectifies = true;
        break;
      case ActivationKind::kSwigluOai:
        linear *= activation.alpha;
        up_shift = activation.beta;
        break;
      case ActivationKind::kSitu:
        formula = Formula::kSitu;
        gate_bound = activation.alpha;
        up_bound = activation.beta;
        inverse_gate_bound = 1 / gate_bound;
        inverse_up_bound = 1 / up_bound;
        break;
    }
  }
};

}  // namespace ng::gpu
