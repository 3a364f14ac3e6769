// A GEMM's output, from the registers of tiles with up to 64 rows or swap-AB. Each warp stores its own part,
// and waits for no other.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/shuffle.cuh"
#include "cuda/sm90/gemm_params.hpp"
#include "cuda/sm90/mainloop/accumulators.cuh"

namespace ng::sm90 {

// Any dtype, alignment and edge.
template <class Element, class Tile>
__device__ __forceinline__ void store_elements(const View& out, const TileRows& at, const Tile& tile) {
  const int column = at.n_tile * Tile::kTileN + tile.own_n();
  const int columns = static_cast<int>(out.cols) - column, rows = at.rows - tile.own_m();
  Element* first =
      static_cast<Element*>(out.data) + out.offset(at.token_group, at.first_row + tile.own_m(), column);
#pragma unroll
  for (int step = 0; step < Tile::kSize; ++step) {
    const int i = Tile::by_token(step);
    if (tile.m_of(i) >= rows || tile.n_of(i) >= columns) continue;
    Element& to = first[tile.m_of(i) * out.row_stride + tile.n_of(i)];
    if constexpr (std::is_same_v<Element, float>) {
      to = tile.accum[i];
    } else {
      to = gpu::pack_pair(tile.accum[i], tile.accum[i], out.dtype);
    }
  }
}

// An even lane gets its own and the next lane's `low`, and that lane both `high`.
__device__ __forceinline__ uint2 exchange(uint32_t low, uint32_t high) {
  const bool odd = lane_index() % 2 != 0;
  const uint32_t received = __shfl_xor_sync(gpu::kWholeWarp, odd ? low : high, 1);
  return odd ? uint2{received, high} : uint2{low, received};
}

// After that exchange, the first of a lane's four neighbours among its quad's sixteen.
__device__ __forceinline__ int exchanged_column() {
  return (lane_index() % 2 != 0 ? 8 : 0) + (lane_index() & 2) * 2;
}

// Transposed, a quad has a token's sixteen outputs.
template <ng_format kDtype, int kTileM, int kHalves, int kFirst>
__device__ __forceinline__ void store_vectors(const View& out, const TileRows& at,
                                              const SwapAbTile<kTileM, kHalves, kFirst>& tile, int warp) {
  const int token = kFirst + lane_index() / 4;
  const int column = at.n_tile * tile.kTileN + 16 * warp + exchanged_column();
  uint16_t* to = static_cast<uint16_t*>(out.data) + out.offset(at.token_group, at.first_row + token, column);
#pragma unroll
  for (int first = 0; first < kTileM; first += 8, to += 8 * out.row_stride) {
    if (first % (2 * kStepM) == 0 && kFirst + first >= at.rows) break;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float* four = tile.accum + half * tile.kHalfSize + first / 2;
      const uint32_t low = ptx::movmatrix_trans(gpu::pack_pair(four[0], four[1], kDtype));
      const uint32_t high = ptx::movmatrix_trans(gpu::pack_pair(four[2], four[3], kDtype));
      const uint2 neighbours = exchange(low, high);
      if (token + first < at.rows && column + half * kHalfN < static_cast<int>(out.cols))
        *reinterpret_cast<uint2*>(to + half * kHalfN) = neighbours;
    }
  }
}

// A quad has eight neighbouring outputs of a token at a time, and after the exchange a whole sector.
template <ng_format kDtype>
__device__ __forceinline__ void store_vectors(const View& out, const TileRows& at, const Direct64x128& tile,
                                              int warp) {
  const int token = tile.own_m();
  const int column = at.n_tile * tile.kTileN + warp / 4 * 64 + exchanged_column();
  uint16_t* to = static_cast<uint16_t*>(out.data) + out.offset(at.token_group, at.first_row + token, column);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* two = tile.accum + i / 2 * 8 + i % 2 * 2;
    const uint2 four =
        exchange(gpu::pack_pair(two[0], two[1], kDtype), gpu::pack_pair(two[4], two[5], kDtype));
    if (token + i % 2 * 8 < at.rows && column + i / 2 * 16 < static_cast<int>(out.cols))
      *reinterpret_cast<uint2*>(to + i % 2 * 8 * out.row_stride + i / 2 * 16) = four;
  }
}

template <class Tile>
__device__ __forceinline__ void store_output(const GemmParams& params, const TileRows& at, const Tile& tile,
                                             int warp) {
  const View& out = params.out;
  if (out.dtype == NG_FLOAT32) return store_elements<float>(out, at, tile);
  if (!params.out_is_aligned) return store_elements<uint16_t>(out, at, tile);
  if (out.dtype == NG_FLOAT16) return store_vectors<NG_FLOAT16>(out, at, tile, warp);
  store_vectors<NG_BFLOAT16>(out, at, tile, warp);
}

}  // namespace ng::sm90
