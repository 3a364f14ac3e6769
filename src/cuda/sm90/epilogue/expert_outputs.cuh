// The epilogue of a down tile. Each pair's 256 outputs go as bf16 to a ring in global memory, for the
// combine.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/mainloop/accumulators.cuh"

namespace ng::sm90 {

using gpu::MoeParams;

// Of a ticket's `tile`th N tile: a row for each live pair, by rank.
__device__ __forceinline__ uint8_t* expert_outputs_at(const MoeParams& params, const Work& work, int tile) {
  return params.expert_outputs + (work.place + tile) * work.live_pairs * kExpertOutputBytes;
}

// They are in the order in which a swap-AB tile's threads hold them. That needs no transposition here, and
// the combine undoes it after summing. Position 32w + 4g + 2 half + r holds column 128 half + 16w + 8r + g.

template <int kTileM, int kFirst>
__device__ __forceinline__ void store_expert_outputs(const MoeParams& params, uint8_t* outputs,
                                                     const int* ranks, int rows,
                                                     const SwapAbTile<kTileM, 2, kFirst>& tile) {
  uint8_t* to = outputs + gpu::thread_index() / 4 * 8;
  asm("" : "+l"(to));  // whole, so that one multiply-add makes each address
  const int* own_ranks = ranks + tile.own_m();
  const int own_rows = rows - tile.own_m();
#pragma unroll
  for (int step = 0; step < kTileM; step += kStepM) {
    if (kFirst + step >= rows) break;
    const int2 low = *reinterpret_cast<const int2*>(own_ranks + step);
    const int2 high = *reinterpret_cast<const int2*>(own_ranks + step + 8);
    const int rank[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int i = step / 2 + own / 2 * 4 + own % 2;
      const uint2 four{gpu::pack_bf16(tile.accum[i], tile.accum[i + 2]),
                       gpu::pack_bf16(tile.accum[tile.kHalfSize + i], tile.accum[tile.kHalfSize + i + 2])};
      ptx::st_global_8_if(step + own / 2 * 8 + own % 2 < own_rows,
                          to + uint64_t{static_cast<uint32_t>(rank[own])} * kExpertOutputBytes, four,
                          params.outputs_policy);
    }
  }
}

__device__ __forceinline__ void store_expert_outputs(const MoeParams& params, uint8_t* outputs,
                                                     const int* ranks, int rows,
                                                     const DirectTile<kMaxTileN>& tile) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = tile.own_m() + 8 * r;
    const bool live = token < rows;
    uint8_t* to = outputs + (live ? ranks[token] : 0) * kExpertOutputBytes + lane_index() % 4 * 16;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const auto pack = [&](int half, int e) {
        return gpu::pack_bf16(tile.accum[64 * half + 8 * step + 2 * r + e],
                              tile.accum[64 * half + 8 * step + 4 + 2 * r + e]);
      };
      const uint4 eight{pack(0, 0), pack(1, 0), pack(0, 1), pack(1, 1)};
      if (live) ptx::st_global_16(to + 64 * step, eight, params.outputs_policy);
    }
  }
}

}  // namespace ng::sm90
