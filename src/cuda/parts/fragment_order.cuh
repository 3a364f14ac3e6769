// The order of K in which MXFP4's main loop takes its tokens. Any order within a K tile gives the right sums
// if the weights have it too, and in this one a thread's share of wgmma's A operand is one whole group of
// weights. As 4-byte words, a tile's [4 groups][8 words] are transposed.
#pragma once

#include "cuda/parts/group_quantizer.cuh"

namespace ng::gpu {

// Stores the K tile at `to` that eight neighbouring lanes hold. The whole warp must call this together.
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
