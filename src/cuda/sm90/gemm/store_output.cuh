// The epilogue of a product. Each warp stores its own part of a tile, and waits for no other.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/shuffle.cuh"
#include "cuda/sm90/gemm/shared.cuh"
#include "cuda/sm90/tiles/full_tile.cuh"
#include "cuda/sm90/tiles/narrow_tile.cuh"

namespace ng::sm90 {

// Calls body(format) with a 16-bit format as a compile-time constant.
template <class Body>
__device__ __forceinline__ void with_half_format(ng_format format, Body body) {
  if (format == NG_FLOAT16) {
    body(std::integral_constant<ng_format, NG_FLOAT16>{});
  } else {
    body(std::integral_constant<ng_format, NG_BFLOAT16>{});
  }
}

// ---- Narrow tiles: a warp has sixteen neighbouring outputs of each token, and stores them from registers.

// Any format, alignment and edge.
template <class Element, int kWidth, int kHalves, int kFirst, class Convert>
__device__ __forceinline__ void store_elements(const View& out, const GemmWork& work,
                                               const NarrowTile<kWidth, kHalves, kFirst>& tile,
                                               Convert convert) {
  const int column = work.column * kHalves * kScaleBlock + tile.own_row();
  const int columns = static_cast<int>(out.cols) - column, rows = work.rows - tile.own_token();
  Element* first = static_cast<Element*>(out.data) +
                   out.offset(work.token_group, work.first_row + tile.own_token(), column);
#pragma unroll
  for (int own = 0; own < kWidth / 4; ++own) {
    const int token = own / 2 * 8 + own % 2;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int row = i / 2 * kScaleBlock + i % 2 * 8;
      if (token < rows && row < columns)
        first[token * out.row_stride + row] =
            convert(tile.sums[i / 2 * tile.kHalfSums + own / 2 * 4 + i % 2 * 2 + own % 2]);
    }
  }
}

template <int kWidth, int kHalves, int kFirst>
__device__ __forceinline__ void store_output(const GemmParams& params, const GemmWork& work,
                                             const NarrowTile<kWidth, kHalves, kFirst>& tile, int warp) {
  const View& out = params.out;
  if (out.format == NG_FLOAT32) return store_elements<float>(out, work, tile, [](float sum) { return sum; });
  if (!params.out_is_aligned) {
    return store_elements<uint16_t>(out, work, tile,
                                    [&](float sum) { return gpu::pack_pair(sum, sum, out.format); });
  }
  // Transposed, a quad has a token's sixteen outputs. One exchange leaves each lane four that are neighbours.
  const int token = kFirst + lane_index() / 4;
  const bool odd = lane_index() % 2 != 0;
  const int column = work.column * kHalves * kScaleBlock + 16 * warp + (odd ? 8 : 0) + (lane_index() & 2) * 2;
  uint16_t* to =
      static_cast<uint16_t*>(out.data) + out.offset(work.token_group, work.first_row + token, column);
  with_half_format(out.format, [&](auto format) {
#pragma unroll
    for (int first = 0; first < kWidth; first += 8, to += 8 * out.row_stride) {
      if (first % (2 * kRowStep) == 0 && kFirst + first >= work.rows) break;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float* four = tile.sums + half * tile.kHalfSums + first / 2;
        const uint32_t low = ptx::movmatrix_trans(gpu::pack_pair(four[0], four[1], format()));
        const uint32_t high = ptx::movmatrix_trans(gpu::pack_pair(four[2], four[3], format()));
        const uint32_t received = __shfl_xor_sync(gpu::kWholeWarp, odd ? low : high, 1);
        if (token + first < work.rows && column + half * kScaleBlock < static_cast<int>(out.cols))
          *reinterpret_cast<uint2*>(to + half * kScaleBlock) =
              odd ? uint2{received, high} : uint2{low, received};
      }
    }
  });
}

// ---- Full tiles: a warp's sixteen rows leave through shared memory, in swizzled chunks of 128 bytes a row.
// TMA drains them while the warp goes on to its next tile.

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

// In a tile that is no whole number of chunks, the last overlaps the one before.
template <int kColumns, int kElementBytes>
__device__ __forceinline__ constexpr int first_column_of(int chunk) {
  constexpr int kChunkColumns = kChunkRowBytes / kElementBytes;
  return std::min(chunk * kChunkColumns, kColumns - kChunkColumns);
}

// Sends the tile's chunks from `first` up to `end` on their way.
template <int kColumns, int kElementBytes>
__device__ __forceinline__ void send_chunks(const GemmParams& params, const GemmWork& work, int warp,
                                            const uint8_t* chunks, int first, int end) {
  const View& out = params.out;
  const int rows = min(work.rows - 16 * warp, 16), row = work.first_row + 16 * warp;
  const auto column_of = [&](int chunk) {
    return work.column * kColumns + first_column_of<kColumns, kElementBytes>(chunk);
  };
  ptx::fence_proxy_async();
  __syncwarp();
  if (params.out_is_aligned && (rows == 16 || !is_counted(params.grouping))) {
    if (!ptx::elect_sync()) return;
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, chunks += kChunkBytes) {
      ptx::cp_async_bulk_tensor_store(&params.out_map, column_of(chunk) * kElementBytes, row,
                                      work.token_group, ptx::shared_address(chunks));
    }
    return ptx::cp_async_bulk_commit_group();
  }
#pragma unroll 1
  for (int chunk = first; chunk < end; ++chunk, chunks += kChunkBytes) {
    uint8_t* to =
        static_cast<uint8_t*>(out.data) + out.offset(work.token_group, row, column_of(chunk)) * kElementBytes;
    const int bytes = min(static_cast<int>(out.cols) - column_of(chunk), kChunkRowBytes) * kElementBytes;
    params.out_is_aligned ? copy_chunk<uint4>(to, out.row_stride * kElementBytes, chunks, rows, bytes)
                          : copy_chunk<uint16_t>(to, out.row_stride * kElementBytes, chunks, rows, bytes);
  }
}

// write(its first column, chunk) fills a chunk.
template <int kColumns, int kElementBytes, class Write>
__device__ __forceinline__ void store_chunks(const GemmParams& params, const GemmWork& work, int warp,
                                             Write write) {
  constexpr int kChunks = ceil_div(kColumns * kElementBytes, kChunkRowBytes);
  if (work.rows <= 16 * warp) return;
  const int slots = params.layout.chunks;
  uint8_t* chunks = shared_memory + params.layout.first_chunk + warp * slots * kChunkBytes;
  int filled = 0;
#pragma unroll
  for (int index = 0; index < kChunks; ++index) {
    if (filled == 0) {
      ptx::cp_async_bulk_wait_read();
      __syncwarp();
    }
    write(first_column_of<kColumns, kElementBytes>(index), chunks + filled * kChunkBytes);
    if (++filled < slots && index + 1 < kChunks) continue;
    send_chunks<kColumns, kElementBytes>(params, work, warp, chunks, index + 1 - filled, index + 1);
    filled = 0;
  }
}

template <int kColumns>
__device__ __forceinline__ void store_output(const GemmParams& params, const GemmWork& work,
                                             const FullTile<kColumns>& tile, int warp) {
  const int lane = lane_index();
  if (params.out.format == NG_FLOAT32) {
    const int own = lane / 4 * kChunkRowBytes + (lane % 4 * 8 ^ lane / 4 * 16);
    return store_chunks<kColumns, 4>(params, work, warp, [&](int column, uint8_t* chunk) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = tile.sums + column / 2 + 2 * i;
        // Not as one vector, which would fix their registers (see pin).
        auto* to = reinterpret_cast<volatile float*>(chunk + (own ^ i / 2 * 32) + i % 2 * 8 * kChunkRowBytes);
        to[0] = pair[0];
        to[1] = pair[1];
      }
    });
  }
  const int own = lane % 16 * kChunkRowBytes + (lane / 16 ^ lane % 8) * 16;
  store_chunks<kColumns, 2>(params, work, warp, [&](int column, uint8_t* chunk) {
    with_half_format(params.out.format, [&](auto format) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float* eight = tile.sums + column / 2 + 8 * step;
        uint32_t pairs[4];
        for (int i = 0; i < 4; ++i) pairs[i] = gpu::pack_pair(eight[2 * i], eight[2 * i + 1], format());
        ptx::stmatrix_x4(ptx::shared_address(chunk) + (own ^ step * 32), pairs);
      }
    });
  });
}

}  // namespace ng::sm90
