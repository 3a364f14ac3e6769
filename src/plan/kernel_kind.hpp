// What a GPU kernel is compiled for: a format of weights, and a type of MMA.
#pragma once

#include "core/problem.hpp"

namespace ng {

struct KernelKind {
  WeightFormat format;
  MmaType mma;

  [[nodiscard]] constexpr bool weight_only() const { return mma != MmaType::kE4m3; }
  // Of a layer's second GEMM, if this is its first's.
  [[nodiscard]] constexpr KernelKind of_down() const {
    return {format, mma == MmaType::kFloat16 ? MmaType::kBfloat16 : mma};
  }
  friend constexpr bool operator==(const KernelKind&, const KernelKind&) = default;
};

// A weight-only kernel looks up a scale for each 32 of K, whatever one covers. So that of the format with
// such groups serves all those with its elements.
inline constexpr int kWeightOnlyGroupK = 32;

constexpr KernelKind kind_for(WeightFormat format, MmaType mma) {
  const FormatInfo own = info_of(format);
  if (mma != MmaType::kE4m3 && own.block_k[0] > kWeightOnlyGroupK) {
    for (const FormatInfo& info : kFormats) {
      if (info.decoder == own.decoder && info.block_k[0] == kWeightOnlyGroupK) return {info.format, mma};
    }
  }
  return {format, mma};
}

constexpr KernelKind kind_for(const GemmProblem& problem) {
  return kind_for(problem.b.format, problem.mma_type());
}

// Of a layer's first GEMM. The second's hidden activations are never fp16, and nor are tokens that have been
// multiplied by the router's weight.
constexpr KernelKind kind_for(const MoeProblem& problem) {
  const bool half = problem.x.dtype == NG_FLOAT16 && !problem.weight_on_input;
  return kind_for(problem.down.format, !problem.token_scaling.weight_only ? MmaType::kE4m3
                                       : half                             ? MmaType::kFloat16
                                                                          : MmaType::kBfloat16);
}

}  // namespace ng
