// FP8 weights go to the tensor cores as they are stored.
#pragma once

#include "cuda/formats/traits.cuh"

namespace ng::gpu {

template <>
struct Traits<WeightFormat::kFp8> : Sizes<WeightFormat::kFp8> {
  __device__ __forceinline__ uint4 read16(const uint8_t* stored) const {
    return *reinterpret_cast<const uint4*>(stored);
  }
};

}  // namespace ng::gpu
