// int4 weights become e4m3 integers in registers, straight from the order in which checkpoints store them.
#pragma once

#include "cuda/formats/traits.cuh"
#include "cuda/ptx/shuffle.cuh"

namespace ng::gpu {

// Looks up four two's complement nibbles at once, exactly. Each table gives zero for the other's values,
// since no entry has its top bit set: the negative codes are all even, and are kept halved.
template <WeightFormat kWeights>
requires(info_of(kWeights).decoder == Decoder::kInt4) struct Traits<kWeights> : Sizes<kWeights> {
  uint32_t low_positive = 0x44403800 * one(), low_negative = 0x65666768 * one();

  // A 1 that the compiler cannot see through. It would copy a constant into a register before every use.
  __device__ __forceinline__ static uint32_t one() { return __popc(ptx::lanemask_eq()); }

  __device__ __forceinline__ uint32_t decode4(uint32_t nibbles) const {
    const uint32_t positive = ptx::prmt(low_positive, 0x4E4C4A48, nibbles);           // 0 to 7
    const uint32_t negative = ptx::prmt(low_negative, 0x5C606264, nibbles ^ 0x8888);  // -8 to -1
    return 2 * negative + positive;
  }

  __device__ __forceinline__ uint4 read16(const uint8_t* stored) const {
    const uint2 nibbles = *reinterpret_cast<const uint2*>(stored);
    return {decode4(nibbles.x), decode4(nibbles.x >> 16), decode4(nibbles.y), decode4(nibbles.y >> 16)};
  }
};

}  // namespace ng::gpu
