// A warp's MMAs by their type, on the pieces of K that its lanes have loaded.
#pragma once

#include "core/formats.hpp"
#include "cuda/ptx/mma.cuh"

namespace ng::gpu {

template <MmaType kType>
__device__ __forceinline__ void mma_pieces(float (&accum)[4], uint2 upper, uint2 lower, uint2 b) {
  if constexpr (kType == MmaType::kE4m3) ptx::mma_e4m3(accum, upper, lower, b);
  if constexpr (kType == MmaType::kBfloat16) ptx::mma_bf16(accum, upper, lower, b);
  if constexpr (kType == MmaType::kFloat16) ptx::mma_f16(accum, upper, lower, b);
}

template <MmaType kType>
__device__ __forceinline__ void mma_pieces(float (&accum)[4], uint4 upper, uint4 lower, uint4 b) {
  mma_pieces<kType>(accum, uint2{upper.x, upper.y}, uint2{lower.x, lower.y}, uint2{b.x, b.y});
  mma_pieces<kType>(accum, uint2{upper.z, upper.w}, uint2{lower.z, lower.w}, uint2{b.z, b.w});
}

}  // namespace ng::gpu
