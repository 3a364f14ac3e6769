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

template <Formula kFormula>
__device__ __forceinline__ float gated(float gate, float up, const Gate& by) {
  gate = min_nan(gate, by.limit_before);
  if constexpr (kFormula == Formula::kSwiglu) {
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(by.up_most));
    return gate * logistic2(-Gate::kLog2E * gate) * up;
  }
  up = max_nan(min_nan(up, by.up_most), by.up_least);
  if constexpr (kFormula == Formula::kRamp) {
    const float smooth = logistic2(gate * fmaf(by.cubic * gate, gate, by.linear));
    const float rectified = max_nan(gate, 0.0F);
    gate = by.rectifies ? rectified * rectified : gate * smooth;
    up += by.up_shift;
  } else if constexpr (kFormula == Formula::kErf) {
    gate = gate * 0.5F * erfcf(gate * -0.7071067811865476F);
  } else {
    gate = by.gate_bound * tanhf(gate * by.inverse_gate_bound) * logistic2(-Gate::kLog2E * gate);
    up = by.up_bound * tanhf(up * by.inverse_up_bound);
  }
  return min_nan(gate, by.limit_after) * up;
}

template <Formula kFormula>
__device__ __noinline__ float gated_out_of_line(float gate, float up, const Gate& by) {
  return gated<kFormula>(gate, up, by);
}

// Unrolled, erfc and tanh take registers and code from every other activation. `by` must be a kernel's
// __grid_constant__ parameter, or the call copies it to local memory.
template <Formula kFormula>
__device__ __forceinline__ float gated_compactly(float gate, float up, const Gate& by) {
  if constexpr (kFormula == Formula::kErf || kFormula == Formula::kSitu)
    return gated_out_of_line<kFormula>(gate, up, by);
  return gated<kFormula>(gate, up, by);
}

template <Formula kFormula>
using FormulaOf = std::integral_constant<Formula, kFormula>;

// Calls body(formula) with the formula as a compile-time constant.
template <class Body>
__device__ __forceinline__ void with_formula(const Gate& gate, Body body) {
  switch (gate.formula) {
    case Formula::kSwiglu:
      return body(FormulaOf<Formula::kSwiglu>{});
    case Formula::kRamp:
      return body(FormulaOf<Formula::kRamp>{});
    case Formula::kErf:
      return body(FormulaOf<Formula::kErf>{});
    case Formula::kSitu:
      return body(FormulaOf<Formula::kSitu>{});
  }
  __builtin_unreachable();
}

}  // namespace ng::gpu
