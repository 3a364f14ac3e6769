// A GEMM's output from a full tile, which is a direct one of 128 rows. It leaves through shared memory in
// swizzled chunks, each a warp's sixteen rows by 128 bytes.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shuffle.cuh"
#include "cuda/sm90/gemm_params.hpp"
#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

template <class Tile>
inline constexpr bool kIsFull = false;
template <int kN>
inline constexpr bool kIsFull<DirectTile<kN, kFullTileM>> = true;

__device__ __forceinline__ uint8_t* spare_chunk(int warp) {
  return shared_memory + kGemmControlBytes + warp * kChunkBytes;
}

// The chunk's worth of columns from `column` on.
template <ng_format kDtype, int kN>
__device__ __forceinline__ void write_chunk(uint8_t* chunk, const DirectTile<kN>& tile, int column) {
  const int lane = lane_index();
  if constexpr (kDtype == NG_FLOAT32) {
    const int own = lane / 4 * kChunkRowBytes + (lane % 4 * 8 ^ lane / 4 * 16);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* two = tile.accum + column / 2 + 2 * i;
      // Not as one vector, which would fix their registers (see pin).
      auto* to = reinterpret_cast<volatile float*>(chunk + (own ^ i / 2 * 32) + i % 2 * 8 * kChunkRowBytes);
      to[0] = two[0];
      to[1] = two[1];
    }
  } else {
    const int own = lane % 16 * kChunkRowBytes + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const float* eight = tile.accum + column / 2 + 8 * step;
      uint32_t packed[4];
      for (int i = 0; i < 4; ++i) packed[i] = gpu::pack_pair(eight[2 * i], eight[2 * i + 1], kDtype);
      ptx::stmatrix_x4(ptx::shared_address(chunk) + (own ^ step * 32), packed);
    }
  }
}

// ---- By each consumer warp itself, one chunk after another, through its spare chunk

// For rows that TMA cannot address, and for a group's last rows, whose neighbours must be left alone.
template <class Unit>
__device__ __forceinline__ void copy_chunk(uint8_t* to, int64_t row_stride, const uint8_t* chunk, int rows,
                                           int bytes) {
#pragma unroll 1
  for (int at = lane_index() * sizeof(Unit); at < rows * kChunkRowBytes; at += gpu::kLanes * sizeof(Unit)) {
    const int row = at / kChunkRowBytes, byte = at % kChunkRowBytes;
    if (byte < bytes)
      *reinterpret_cast<Unit*>(to + row * row_stride + byte) =
          *reinterpret_cast<const Unit*>(chunk + (at ^ row % 8 * 16));
  }
}

// `column` is the chunk's first in the output.
template <int kElementBytes>
__device__ __forceinline__ void send_chunk(const GemmParams& params, const TileRows& at, int warp,
                                           int column) {
  const View& out = params.out;
  const int rows = min(at.rows - 16 * warp, 16), row = at.first_row + 16 * warp;
  const uint8_t* chunk = spare_chunk(warp);
  ptx::fence_proxy_async();
  __syncwarp();
  if (params.out_is_aligned && (rows == 16 || !is_counted(params.grouping))) {
    if (!ptx::elect_sync()) return;
    ptx::cp_async_bulk_tensor_store(&params.warp_out_map, column * kElementBytes, row, at.token_group,
                                    ptx::shared_address(chunk));
    return ptx::cp_async_bulk_commit_group();
  }
  uint8_t* to = static_cast<uint8_t*>(out.data) + out.offset(at.token_group, row, column) * kElementBytes;
  const int bytes = min(static_cast<int>(out.cols) - column, kChunkRowBytes) * kElementBytes;
  params.out_is_aligned ? copy_chunk<uint4>(to, out.row_stride * kElementBytes, chunk, rows, bytes)
                        : copy_chunk<uint16_t>(to, out.row_stride * kElementBytes, chunk, rows, bytes);
}

// In a tile that is no whole number of chunks, the last overlaps the one before.
template <int kElementBytes, int kN>
__device__ __forceinline__ void store_chunks(const GemmParams& params, const TileRows& at,
                                             const DirectTile<kN>& tile, int warp) {
  constexpr int kChunkColumns = kChunkRowBytes / kElementBytes;
  if (at.rows <= 16 * warp) return;
#pragma unroll
  for (int index = 0; index < ceil_div(kN, kChunkColumns); ++index) {
    const int column = least(index * kChunkColumns, kN - kChunkColumns);
    ptx::cp_async_bulk_wait_read();
    __syncwarp();
    if constexpr (kElementBytes == 4) {
      write_chunk<NG_FLOAT32>(spare_chunk(warp), tile, column);
    } else if (params.out.dtype == NG_FLOAT16) {
      write_chunk<NG_FLOAT16>(spare_chunk(warp), tile, column);
    } else {
      write_chunk<NG_BFLOAT16>(spare_chunk(warp), tile, column);
    }
    send_chunk<kElementBytes>(params, at, warp, at.n_tile * kN + column);
  }
}

template <int kN>
__device__ __forceinline__ void store_output(const GemmParams& params, const TileRows& at,
                                             const DirectTile<kN>& tile, int warp) {
  if (params.out.dtype == NG_FLOAT32) return store_chunks<4>(params, at, tile, warp);
  store_chunks<2>(params, at, tile, warp);
}

// ---- By the store warp, in 16 bits. A slice is one chunk of each consumer warp. The spare chunks hold the
// tile's last slice, and its last stage the others.

inline constexpr int kSliceColumns = kChunkRowBytes / 2;
inline constexpr int kSliceBytes = kConsumerWarps * kChunkBytes;

template <int kN>
inline constexpr int kSlicesInStage = ceil_div(kN, kSliceColumns) - 1;

// Transposed, a slice is a box for each warpgroup: the slice's columns by that warpgroup's 64 rows.
template <ng_format kDtype, bool kTransposes, int kN>
__device__ __forceinline__ void write_slice(uint8_t* slice, const DirectTile<kN>& tile, int warp,
                                            int column) {
  if constexpr (!kTransposes) return write_chunk<kDtype>(slice + warp * kChunkBytes, tile, column);
  const int lane = lane_index();
  const uint32_t own = ptx::shared_address(slice) + warp / 4 * kSliceBytes / 2 +
                       (lane / 16 * 8 + lane % 8) * kChunkRowBytes +
                       ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const float* eight = tile.accum + column / 2 + 8 * step;
    uint32_t packed[4];
    for (int i = 0; i < 4; ++i) packed[i] = gpu::pack_pair(eight[2 * i], eight[2 * i + 1], kDtype);
    ptx::stmatrix_x4_trans(own + step * kChunkBytes, packed);
  }
}

template <ng_format kDtype, bool kTransposes, int kN>
__device__ __forceinline__ void write_slices(const DirectTile<kN>& tile, int warp, const Stage& stage) {
  static_assert(kSlicesInStage<kN> * kSliceBytes <= (kN + kFullTileM) * kTokenBytes);
  write_slice<kDtype, kTransposes>(spare_chunk(0), tile, warp, kN - kSliceColumns);
  sync_consumers();  // the other warps have finished with the stage too
#pragma unroll
  for (int slice = 0; slice < kSlicesInStage<kN>; ++slice)
    write_slice<kDtype, kTransposes>(stage.memory() + slice * kSliceBytes, tile, warp, slice * kSliceColumns);
}

template <bool kTransposes, int kN>
__device__ __forceinline__ void write_slices(ng_format dtype, const DirectTile<kN>& tile, int warp,
                                             const Stage& stage) {
  ptx::cp_async_bulk_wait_read();
  __syncwarp();
  dtype == NG_FLOAT16 ? write_slices<NG_FLOAT16, kTransposes>(tile, warp, stage)
                      : write_slices<NG_BFLOAT16, kTransposes>(tile, warp, stage);
  ptx::fence_proxy_async();
}

// Those at `source`, to the tile's columns from `column` on. Returns when they have been read.
template <class Config>
__device__ __forceinline__ void send_slices(const GemmParams& params, const TileRows& at, uint32_t source,
                                            int column, int slices) {
  if (ptx::elect_sync()) {
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      const int n = at.n_tile * Config::kTileN + column + slice * kSliceColumns;
      const uint32_t from = source + slice * kSliceBytes;
      if constexpr (Config::has(kTransposed)) {
#pragma unroll
        for (int group = 0; group < 2; ++group)
          ptx::cp_async_bulk_tensor_store(&params.tile_out_map, (at.first_row + 64 * group) * 2, n, 0,
                                          from + group * kSliceBytes / 2);
      } else {
        ptx::cp_async_bulk_tensor_store(&params.tile_out_map, n * 2, at.first_row, at.token_group, from);
      }
    }
    ptx::cp_async_bulk_commit_group();
  }
  ptx::cp_async_bulk_wait_read();
}

}  // namespace ng::sm90
