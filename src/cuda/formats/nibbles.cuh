// Decoding any 4-bit format whose sixteen values are e4m3 numbers, and whose codes from 8 up are negative.
#pragma once

#include "cuda/formats/traits.cuh"
#include "cuda/ptx/shuffle.cuh"

namespace ng::gpu {

// Looks up four nibbles at once, exactly. Each half of the table gives zero for the other's codes, since no
// entry has its top bit set: the negative values' bytes are all even, and are kept halved.
struct NibbleTable {
  uint32_t from_0, from_4, halved_from_8, halved_from_12;

  // A 1 that the compiler cannot see through. It would copy a constant into a register before every use.
  __device__ __forceinline__ static uint32_t one() { return __popc(ptx::lanemask_eq()); }

  __device__ __forceinline__ uint32_t decode4(uint32_t nibbles) const {
    return decode4(nibbles, nibbles ^ 0x8888);
  }
  __device__ __forceinline__ uint32_t decode4(uint32_t nibbles, uint32_t flipped) const {
    // With a constant 2 this would be a shift and add, on the pipe that the lookups keep full.
    return (blockDim.z + 1) * ptx::prmt(halved_from_8, halved_from_12, flipped) +
           ptx::prmt(from_0, from_4, nibbles);
  }

  __device__ __forceinline__ uint2 decode8(uint32_t nibbles) const {
    // A dot product shifts on the multiplier's pipe, and the lookups keep the other one full.
    const auto high_half = [](uint32_t word) { return __dp2a_lo(word, 0x100U, 0U); };
    const uint32_t flipped = nibbles ^ 0x88888888;
    return {decode4(nibbles, flipped), decode4(high_half(nibbles), high_half(flipped))};
  }

  __device__ __forceinline__ uint4 read16(const uint8_t* stored) const {
    const uint2 nibbles = *reinterpret_cast<const uint2*>(stored);
    const uint2 low = decode8(nibbles.x), high = decode8(nibbles.y);
    return {low.x, low.y, high.x, high.y};
  }
};

}  // namespace ng::gpu
