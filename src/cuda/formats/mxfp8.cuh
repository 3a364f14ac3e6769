// MXFP8 weights are e4m3 already. They differ from FP8 in their scales, one for each 32 of K.
#pragma once

#include "cuda/formats/traits.cuh"

namespace ng::gpu {

template <>
struct Traits<WeightFormat::kMxfp8> : Sizes<WeightFormat::kMxfp8> {
  __device__ __forceinline__ uint4 read16(const uint8_t* stored) const {
    return *reinterpret_cast<const uint4*>(stored);
  }
};

}  // namespace ng::gpu
