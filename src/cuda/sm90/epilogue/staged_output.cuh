// The output of a swap-AB tile with many rows. A warp has only 32 bytes of each, and an SM is slow to store
// so little at a time. So a warpgroup's 128 bytes meet in the tile's last stage, 64 rows in a round.
#pragma once

#include "cuda/sm90/epilogue/output.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

// The stage must hold 64 rows for both warpgroups.
template <class Tile>
__device__ __forceinline__ bool is_staged(const GemmParams& params, const TileRows& at,
                                          const Tile& /*tile*/) {
  return Tile::kHalfSize >= kSmallTileM / 2 && at.rows > 2 * kStepM && params.out_is_aligned &&
         params.out.dtype != NG_FLOAT32 && params.schedule.split_k.value == 1 &&
         params.layout.stages.stage_bytes >= 2 * kSmallTileM * 128;
}

template <ng_format kDtype, int kCount>
__device__ __forceinline__ void pack_sums(const float* sums, uint32_t (&pairs)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pairs[i] = gpu::pack_pair(sums[2 * i], sums[2 * i + 1], kDtype);
}

template <class Tile>
__device__ __forceinline__ void store_staged(const View& out, const TileRows& at, const Tile& tile, int warp,
                                             uint8_t* stage) {
  constexpr int kRowBytes = 128, kTileM = 2 * Tile::kHalfSize;
  uint32_t pairs[Tile::kTileN / kHalfN * kTileM / 4];
  out.dtype == NG_FLOAT16 ? pack_sums<NG_FLOAT16>(tile.accum, pairs)
                          : pack_sums<NG_BFLOAT16>(tile.accum, pairs);
  sync_consumers();  // the other warpgroup has finished with the stage too

  const int lane = gpu::thread_index() % gpu::kLanes, group = warp / 4,
            thread = warp % 4 * gpu::kLanes + lane;
  uint8_t* buffer = stage + group * kSmallTileM * kRowBytes;
  const uint32_t own = ptx::shared_address(buffer) + (lane / 16 * 8 + lane % 8) * kRowBytes +
                       ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const uint8_t* from = buffer + thread / 8 * kRowBytes + (thread % 8 ^ thread / 8 % 8) * 16;
  const int column = at.n_tile * Tile::kTileN + 64 * group + thread % 8 * 8;
  uint16_t* to =
      static_cast<uint16_t*>(out.data) + out.offset(at.token_group, at.first_row + thread / 8, column);
#pragma unroll
  for (int half = 0; half < Tile::kTileN / kHalfN; ++half) {
    const int rows = column + half * kHalfN < static_cast<int>(out.cols) ? at.rows - thread / 8 : 0;
#pragma unroll
    for (int first = 0; first < kTileM; first += kSmallTileM) {
      if (first >= at.rows) break;
      if (half + first > 0) sync_warpgroup(group);
#pragma unroll
      for (int row = first; row < least(first + kSmallTileM, kTileM); row += kStepM) {
        const uint32_t* four = pairs + (half * kTileM + row) / 4;
        ptx::stmatrix_x4_trans(own + (row - first) * kRowBytes, four);
      }
      sync_warpgroup(group);
#pragma unroll
      for (int row = first; row < least(first + kSmallTileM, kTileM); row += kStepM) {
        const uint4 eight = *reinterpret_cast<const uint4*>(from + (row - first) * kRowBytes);
        if (row < rows) *reinterpret_cast<uint4*>(to + row * out.row_stride + half * kHalfN) = eight;
      }
    }
  }
  ptx::fence_proxy_async();  // TMA refills the stage next
}

}  // namespace ng::sm90
