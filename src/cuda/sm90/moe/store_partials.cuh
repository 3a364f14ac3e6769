// The epilogue of a down tile: each pair's 256 outputs go to the ring as bf16, in the order in which a narrow
// tile's threads hold them. That needs no transposition here, and the combine undoes it after summing.
// Position 32w + 4g + 2 half + r holds column 128 half + 16w + 8r + g.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/moe/shared.cuh"
#include "cuda/sm90/tiles/full_tile.cuh"
#include "cuda/sm90/tiles/narrow_tile.cuh"

namespace ng::sm90 {

__device__ __forceinline__ ptx::L2Policy partials_policy(const MoeParams& params) {
  return params.partials_in_l2 ? ptx::L2Policy::kEvictLast : ptx::L2Policy::kNormal;
}

template <int kWidth, int kFirst>
__device__ __forceinline__ void store_partials(const MoeParams& params, const Job& job, int rows,
                                               const NarrowTile<kWidth, 2, kFirst>& tile) {
  uint8_t* to = partials_at(params, job.work.place, 0) + gpu::thread_index() / 4 * 8;
  const int* own_pairs = job.pairs + tile.own_token();
  const int own_rows = rows - tile.own_token();
#pragma unroll
  for (int step = 0; step < kWidth; step += kRowStep) {
    if (kFirst + step >= rows) break;
    const int2 low = *reinterpret_cast<const int2*>(own_pairs + step);
    const int2 high = *reinterpret_cast<const int2*>(own_pairs + step + 8);
    const int pair[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int i = step / 2 + own / 2 * 4 + own % 2;
      const uint2 four{gpu::pack_bf16(tile.sums[i], tile.sums[i + 2]),
                       gpu::pack_bf16(tile.sums[tile.kHalfSums + i], tile.sums[tile.kHalfSums + i + 2])};
      if (step + own / 2 * 8 + own % 2 < own_rows) {
        ptx::st_global_8(to + static_cast<uint64_t>(static_cast<uint32_t>(pair[own])) * kPartialBytes, four,
                         partials_policy(params));
      }
    }
  }
}

__device__ __forceinline__ void store_partials(const MoeParams& params, const Job& job, int rows,
                                               const FullTile<kTileColumns>& tile) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = tile.own_token() + 8 * r;
    const bool live = token < rows;
    uint8_t* to = partials_at(params, job.work.place, live ? job.pairs[token] : 0) + lane_index() % 4 * 16;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const auto pack = [&](int half, int e) {
        return gpu::pack_bf16(tile.sums[64 * half + 8 * step + 2 * r + e],
                              tile.sums[64 * half + 8 * step + 4 + 2 * r + e]);
      };
      const uint4 eight{pack(0, 0), pack(1, 0), pack(0, 1), pack(1, 1)};
      if (live) ptx::st_global_16(to + 64 * step, eight, partials_policy(params));
    }
  }
}

}  // namespace ng::sm90
