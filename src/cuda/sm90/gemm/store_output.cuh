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

// An even lane gets its own and the next lane's `low`, and that lane both `high`.
__device__ __forceinline__ uint2 exchange(uint32_t low, uint32_t high) {
  const bool odd = lane_index() % 2 != 0;
  const uint32_t received = __shfl_xor_sync(gpu::kWholeWarp, odd ? low : high, 1);
  return odd ? uint2{received, high} : uint2{low, received};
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
        const uint2 neighbours = exchange(low, high);
        if (token + first < work.rows && column + half * kScaleBlock < static_cast<int>(out.cols))
          *reinterpret_cast<uint2*>(to + half * kScaleBlock) = neighbours;
      }
    }
  });
}

// ---- Short tiles: a quad has eight neighbouring outputs of a token at a time, and stores them from
// registers.

template <class Element, class Convert>
__device__ __forceinline__ void store_elements(const View& out, const GemmWork& work, const ShortTile& tile,
                                               Convert convert) {
  const int column = work.column * kScaleBlock + tile.own_row();
  const int columns = static_cast<int>(out.cols) - column, rows = work.rows - tile.own_token();
  Element* first = static_cast<Element*>(out.data) +
                   out.offset(work.token_group, work.first_row + tile.own_token(), column);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int token = i / 2 % 2 * 8, row = i / 4 * 8 + i % 2;
    if (token < rows && row < columns) first[token * out.row_stride + row] = convert(tile.sums[i]);
  }
}

__device__ __forceinline__ void store_output(const GemmParams& params, const GemmWork& work,
                                             const ShortTile& tile, int warp) {
  const View& out = params.out;
  if (out.format == NG_FLOAT32) return store_elements<float>(out, work, tile, [](float sum) { return sum; });
  if (!params.out_is_aligned) {
    return store_elements<uint16_t>(out, work, tile,
                                    [&](float sum) { return gpu::pack_pair(sum, sum, out.format); });
  }
  // One exchange leaves each lane four neighbours, and the quad a whole sector.
  const int token = tile.own_token();
  const bool odd = lane_index() % 2 != 0;
  const int column = work.column * kScaleBlock + warp / 4 * 64 + (odd ? 8 : 0) + (lane_index() & 2) * 2;
  uint16_t* to =
      static_cast<uint16_t*>(out.data) + out.offset(work.token_group, work.first_row + token, column);
  with_half_format(out.format, [&](auto format) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = tile.sums + i / 2 * 8 + i % 2 * 2;
      const uint2 four =
          exchange(gpu::pack_pair(pair[0], pair[1], format()), gpu::pack_pair(pair[4], pair[5], format()));
      if (token + i % 2 * 8 < work.rows && column + i / 2 * 16 < static_cast<int>(out.cols))
        *reinterpret_cast<uint2*>(to + i % 2 * 8 * out.row_stride + i / 2 * 16) = four;
    }
  });
}

// ---- Full tiles: a warp's sixteen rows leave through shared memory, in swizzled chunks of 128 bytes a row.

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

__device__ __forceinline__ uint8_t* spare_chunk(int warp) {
  return shared_memory + kGemmControlBytes + warp * kChunkBytes;
}

// 64 columns, from `column` on, in a 16-bit format.
template <int kColumns>
__device__ __forceinline__ void write_chunk(uint32_t chunk, const FullTile<kColumns>& tile, int column,
                                            ng_format format) {
  const int lane = lane_index();
  const int own = lane % 16 * kChunkRowBytes + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const float* eight = tile.sums + column / 2 + 8 * step;
    uint32_t pairs[4];
    for (int i = 0; i < 4; ++i) pairs[i] = gpu::pack_pair(eight[2 * i], eight[2 * i + 1], format);
    ptx::stmatrix_x4(chunk + (own ^ step * 32), pairs);
  }
}

// `column` is the chunk's first in the output.
template <int kElementBytes>
__device__ __forceinline__ void send_chunk(const GemmParams& params, const GemmWork& work, int warp,
                                           int column) {
  const View& out = params.out;
  const int rows = min(work.rows - 16 * warp, 16), row = work.first_row + 16 * warp;
  const uint8_t* chunk = spare_chunk(warp);
  ptx::fence_proxy_async();
  __syncwarp();
  if (params.out_is_aligned && (rows == 16 || !is_counted(params.grouping))) {
    if (!ptx::elect_sync()) return;
    ptx::cp_async_bulk_tensor_store(&params.warp_out_map, column * kElementBytes, row, work.token_group,
                                    ptx::shared_address(chunk));
    return ptx::cp_async_bulk_commit_group();
  }
  uint8_t* to = static_cast<uint8_t*>(out.data) + out.offset(work.token_group, row, column) * kElementBytes;
  const int bytes = min(static_cast<int>(out.cols) - column, kChunkRowBytes) * kElementBytes;
  params.out_is_aligned ? copy_chunk<uint4>(to, out.row_stride * kElementBytes, chunk, rows, bytes)
                        : copy_chunk<uint16_t>(to, out.row_stride * kElementBytes, chunk, rows, bytes);
}

// One after another, through the warp's spare chunk. write(its first column) fills it.
template <int kColumns, int kElementBytes, class Write>
__device__ __forceinline__ void store_chunks(const GemmParams& params, const GemmWork& work, int warp,
                                             Write write) {
  if (work.rows <= 16 * warp) return;
#pragma unroll
  for (int index = 0; index < ceil_div(kColumns * kElementBytes, kChunkRowBytes); ++index) {
    const int column = first_column_of<kColumns, kElementBytes>(index);
    ptx::cp_async_bulk_wait_read();
    __syncwarp();
    write(column);
    send_chunk<kElementBytes>(params, work, warp, work.column * kColumns + column);
  }
}

template <int kColumns>
__device__ __forceinline__ void store_output(const GemmParams& params, const GemmWork& work,
                                             const FullTile<kColumns>& tile, int warp) {
  uint8_t* chunk = spare_chunk(warp);
  if (params.out.format == NG_FLOAT32) {
    const int lane = lane_index();
    const int own = lane / 4 * kChunkRowBytes + (lane % 4 * 8 ^ lane / 4 * 16);
    return store_chunks<kColumns, 4>(params, work, warp, [&](int column) {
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
  store_chunks<kColumns, 2>(params, work, warp, [&](int column) {
    with_half_format(params.out.format,
                     [&](auto format) { write_chunk(ptx::shared_address(chunk), tile, column, format()); });
  });
}

}  // namespace ng::sm90
