// MXFP4 weights become e4m3 in registers, straight from the order in which checkpoints store them.
#pragma once

#include "cuda/formats/nibbles.cuh"

namespace ng::gpu {

template <>
struct Traits<WeightFormat::kMxfp4> : Sizes<WeightFormat::kMxfp4>, NibbleTable {
  // 0, 0.5, 1, 1.5 and 2, 3, 4, 6
  static constexpr uint32_t kLow = 0x3C383000, kHigh = 0x4C484440;
  static constexpr uint32_t kSigns = 0x80808080;

  __device__ __forceinline__ Traits()
      : NibbleTable{kLow * one(), kHigh, (kLow | kSigns) / 2 * one(), (kHigh | kSigns) / 2} {}
};

}  // namespace ng::gpu
