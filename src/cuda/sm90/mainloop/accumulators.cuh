// The two ways in which the consumers hold a tile. In both, accum[i] belongs to weight row own_n() + n_of(i)
// and token own_m() + m_of(i).
#pragma once

#include "cuda/sm90/mainloop/mma.cuh"

namespace ng::sm90 {

// Weights are wgmma's A operand, so that the work can follow the row count. Consumer warp w owns rows 16w to
// 16w + 15 of each half of the weights, and all the tokens from kFirst on.
template <int kTileM, int kHalves = 2, int kFirst = 0>
struct SwapAbTile {
  static constexpr bool kIsLast = kFirst == 0;  // of the tiles that share a main loop
  static constexpr int kTileN = kHalves * kHalfN;
  static constexpr int kHalfSize = kTileM / 2, kSize = kHalves * kHalfSize;
  float accum[kSize] = {};

  __device__ __forceinline__ static int own_m() { return kFirst + 2 * (lane_index() % 4); }
  __device__ __forceinline__ static int own_n() {
    return static_cast<int>(gpu::thread_index() / 32 * 16) + lane_index() / 4;
  }
  static constexpr int m_of(int i) { return i % kHalfSize / 4 * 8 + i % 2; }
  static constexpr int n_of(int i) { return i / kHalfSize * kHalfN + i / 2 % 2 * 8; }
  // The accumulators token by token, so that a row's address can be dropped soon.
  static constexpr int by_token(int step) {
    const int token = step / (2 * kHalves), row = step % (2 * kHalves);
    return row / 2 * kHalfSize + token / 2 * 4 + row % 2 * 2 + token % 2;
  }

  // From shared memory. `stage` is a shared address in sixteenths.
  template <int kMmaSize>
  __device__ __forceinline__ static void start(float (&mma_accum)[kMmaSize], int half, uint32_t stage,
                                               int warp) {
    start_mma(mma_accum, stage + (half * kHalfN + warp / 4 * 64) * kTokenBytes / 16,
              stage + (kTileN + kFirst) * kTokenBytes / 16);
  }

  // `row_scales` are those of the thread's two weight rows, and token_scale(i) is that of its ith token.
  // The MMA had the `chunk`th of a half's runs of tokens.
  template <int kMmaSize, class TokenScale>
  __device__ __forceinline__ void promote(const float (&mma_accum)[kMmaSize], int half, float2 row_scales,
                                          TokenScale token_scale, int chunk = 0) {
    float* own = accum + half * kHalfSize + chunk * kMmaSize;
#pragma unroll
    for (int i = 0; i < kMmaSize; ++i) {
      const float row_scale = i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
      own[i] = fmaf(mma_accum[i], row_scale * token_scale(i / 4 * 2 + i % 2), own[i]);
    }
    pin<kMmaSize>(own);
  }

  // The first kCount accumulators of a half.
  template <int kCount>
  __device__ __forceinline__ void scale_rows(int half, float2 row_scales) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      accum[half * kHalfSize + i] *= i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
  }
};

// Tokens are wgmma's A operand, so a thread needs only two token scales for each K tile. A warpgroup has 64
// tokens by kN weight rows. The second has the next 64 tokens, or, in a tile of only 64, the next weight
// rows.
template <int kN, int kTileM = kFullTileM>
struct DirectTile {
  static constexpr bool kIsLast = true;
  static constexpr bool kSideBySide = kTileM < kFullTileM;
  static constexpr int kTileN = kSideBySide ? 2 * kN : kN;
  static constexpr int kSize = kN / 2;
  float accum[kSize] = {};

  __device__ __forceinline__ static int own_m() {
    return static_cast<int>(gpu::thread_index() / 32 * 16 % kTileM) + lane_index() / 4;
  }
  __device__ __forceinline__ static int own_n() {
    return (kSideBySide ? static_cast<int>(gpu::thread_index() / 128 * kN) : 0) + 2 * (lane_index() % 4);
  }
  static constexpr int m_of(int i) { return i / 2 % 2 * 8; }
  static constexpr int n_of(int i) { return i / 4 * 8 + i % 2; }
  static constexpr int by_token(int step) { return step; }  // there are only two

  // With the weight rows from `first_n` on. `stage` is a shared address in sixteenths.
  template <int kMmaSize>
  __device__ __forceinline__ static void start(float (&mma_accum)[kMmaSize], int first_n, uint32_t stage,
                                               int warp, int accumulate = 0) {
    const int tokens = kTileN + (kSideBySide ? 0 : warp / 4 * 64);
    const int weights = first_n + (kSideBySide ? warp / 4 * kN : 0);
    start_mma(mma_accum, stage + tokens * kTokenBytes / 16, stage + weights * kTokenBytes / 16, accumulate);
  }

  // scales_of(weight row) has the scales of the thread's two tokens.
  template <int kMmaSize, class ScalesOf>
  __device__ __forceinline__ void promote(const float (&mma_accum)[kMmaSize], int first_n,
                                          ScalesOf scales_of) {
    float* own = accum + first_n / 2;
#pragma unroll
    for (int i = 0; i < kMmaSize; ++i) {
      const float2 scales = scales_of(first_n + i / 8 * 16);
      own[i] = fmaf(mma_accum[i], i / 2 % 2 == 0 ? scales.x : scales.y, own[i]);
    }
    pin<kMmaSize>(own);
  }
};

using Direct64x128 = DirectTile<kHalfN / 2, kSmallTileM>;  // its weight rows lie in one scale block

// accumulator = change(accumulator, its weight row, its token)
template <class Tile, class Change>
__device__ __forceinline__ void transform(Tile& tile, Change change) {
  const int n = tile.own_n(), m = tile.own_m();
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i)
    tile.accum[i] = change(tile.accum[i], n + tile.n_of(i), m + tile.m_of(i));
}

}  // namespace ng::sm90
