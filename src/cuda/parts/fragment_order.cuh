// The orders of K in which some main loops take their tokens. Any order within a K tile gives the right sums
// if the weights have it too, and in these a thread's share of wgmma's A operand is 32 neighbouring weights.
#pragma once

#include "cuda/parts/group_quantizer.cuh"

namespace ng::gpu {

// For 16-bit tokens: where in its K tile the `i`th value of the `step`th MMA comes from. A register of
// weights has two nibbles that are four apart.
__device__ __forceinline__ int wide_fragment_source(int step, int i) {
  return i / 2 % 4 * 32 + step / 2 * 8 + step % 2 * 2 + i / 8 + i % 2 * 4;
}

// Values i and i + 4 of the jth eight of a K tile's tth 32. They are word t of its 16 bytes number 4j + i.
__device__ __forceinline__ uint32_t wide_fragment_pair(uint4 eight, int i) {
  return __byte_perm(i < 2 ? eight.x : eight.y, i < 2 ? eight.z : eight.w, i % 2 == 0 ? 0x5410 : 0x7632);
}

// For e4m3 tokens: as 4-byte words, a tile's [4 groups][8 words] are transposed. This stores the K tile at
// `to` that eight neighbouring lanes hold. The whole warp must call it together.
__device__ __forceinline__ void store_k_tile(uint8_t* to, uint4 bytes, bool live, bool in_fragment_order) {
  int place = lane_index() % kGroupLanes;
  if (in_fragment_order) {
    // Lane 2t + p has words 4p to 4p + 3 of group t, and gets word 4p + t of each group.
    const auto trade = [&](uint32_t& low, uint32_t& high, int distance) {
      const bool upper = (place & distance) != 0;
      const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    };
    trade(bytes.x, bytes.y, 2);
    trade(bytes.z, bytes.w, 2);
    trade(bytes.x, bytes.z, 4);
    trade(bytes.y, bytes.w, 4);
    place = place % 2 * 4 + place / 2;
  }
  if (live) reinterpret_cast<uint4*>(to)[place] = bytes;
}

}  // namespace ng::gpu
