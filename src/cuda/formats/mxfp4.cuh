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

  // Times a power of two, the values are still e4m3 numbers: from 2^-5, at which 0.5 is the least normal one,
  // up to 2^6, at which 6 is 384. A folded table has them times 2^(rise - kNaturalRise).
  static constexpr int kNaturalRise = 5, kMostRise = 11;

  __device__ __forceinline__ static NibbleTable folded(uint32_t rise) {
    constexpr uint32_t kLowUnit = 0x08080800, kHighUnit = 0x08080808;  // of the exponents; zero stays zero
    constexpr uint32_t kLeastLow = kLow - kNaturalRise * kLowUnit,
                       kLeastHigh = kHigh - kNaturalRise * kHighUnit;
    return {kLeastLow + rise * kLowUnit, kLeastHigh + rise * kHighUnit,
            (kLeastLow | kSigns) / 2 + rise * (kLowUnit / 2),
            (kLeastHigh | kSigns) / 2 + rise * (kHighUnit / 2)};
  }
};

}  // namespace ng::gpu
