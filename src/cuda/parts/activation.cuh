// Gated activations in FP32. Cheaper forms (tanh.approx) are inexact enough to flip many FP8 roundings.
#pragma once

#include <type_traits>

#include "cuda/parts/numbers.cuh"

namespace ng::gpu {

// 1 / (1 + 2^x), without the scaling for subnormals that exp2f and a division would add.
__device__ __forceinline__ float logistic2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `limit` is infinite where there is none.
template <ActivationKind kActivation>
__device__ __forceinline__ float gated(float gate, float up, float limit) {
  constexpr float kLog2E = 1.4426950408889634F;
  gate = min_nan(gate, limit);
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
  if constexpr (kActivation == ActivationKind::kSilu) {
    return gate * logistic2(-kLog2E * gate) * up;
  } else if constexpr (kActivation == ActivationKind::kGeluTanh) {
    constexpr float kLinear = -2 * 0.7978845608028654F * kLog2E;
    return gate * logistic2(gate * fmaf(kLinear * 0.044715F * gate, gate, kLinear)) * up;
  } else {
    return gate * 0.5F * erfcf(gate * -0.7071067811865476F) * up;
  }
}

inline __device__ __noinline__ float gated_gelu(float gate, float up, float limit) {
  return gated<ActivationKind::kGelu>(gate, up, limit);
}

// With erfc out of line: unrolled, it takes registers and code from every other activation.
template <ActivationKind kActivation>
__device__ __forceinline__ float gated_compactly(float gate, float up, float limit) {
  return kActivation == ActivationKind::kGelu ? gated_gelu(gate, up, limit)
                                              : gated<kActivation>(gate, up, limit);
}

template <ActivationKind kKind>
using KindOf = std::integral_constant<ActivationKind, kKind>;

// Calls body(kind) with the kind as a compile-time constant.
template <class Body>
__device__ __forceinline__ void with_activation(ActivationKind kind, Body body) {
  switch (kind) {
    case ActivationKind::kSilu:
      return body(KindOf<ActivationKind::kSilu>{});
    case ActivationKind::kGeluTanh:
      return body(KindOf<ActivationKind::kGeluTanh>{});
    case ActivationKind::kGelu:
      return body(KindOf<ActivationKind::kGelu>{});
    case ActivationKind::kRelu2:
    case ActivationKind::kSwigluOai:
    case ActivationKind::kSitu:
      break;  // the C ABI has no number for these
  }
  __builtin_unreachable();
}

}  // namespace ng::gpu
