// A tile whose weights are wgmma's M operand, so that its width can follow the row count. The weights come in
// halves of 128 rows, and math warp w owns rows 16w to 16w + 15 of each.
#pragma once

#include "cuda/sm90/tiles/product.cuh"
#include "cuda/sm90/tiles/stages.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4,
// sums[half x kHalfSums + 4j + 2r + e] is row g + 8r of the warp and token kFirst + 8j + 2t + e.
template <int kWidth, int kHalves = 2, int kFirst = 0>
struct NarrowTile {
  static constexpr bool kIsLast = kFirst == 0;  // of the tiles that share a main loop
  static constexpr int kHalfSums = kWidth / 2;
  float sums[kHalves * kHalfSums] = {};

  __device__ __forceinline__ static int own_token() { return kFirst + 2 * (lane_index() % 4); }
  __device__ __forceinline__ static int own_row() {
    return static_cast<int>(gpu::thread_index() / 32 * 16) + lane_index() / 4;
  }

  // Adds a product. `row_scales` are those of rows g and g + 8, and
  // token_scale(i) is that of the thread's ith token in the product.
  template <int kSums, class TokenScale>
  __device__ __forceinline__ void promote(const float (&block_sums)[kSums], int half, float2 row_scales,
                                          TokenScale token_scale) {
    float* own = sums + half * kHalfSums;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float row_scale = i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
      own[i] = fmaf(block_sums[i], row_scale * token_scale(i / 4 * 2 + i % 2), own[i]);
    }
    pin<kSums>(own);
  }

  // sum = change(sum, its weight row, its token)
  template <class Change>
  __device__ __forceinline__ void transform(Change change) {
    const int row = own_row(), token = own_token();
#pragma unroll
    for (int i = 0; i < kHalves * kHalfSums; ++i) {
      sums[i] = change(sums[i], row + i / kHalfSums * kScaleBlock + i / 2 % 2 * 8,
                       token + i % kHalfSums / 4 * 8 + i % 2);
    }
  }
};

// A thread's share of the scales of kTokens tokens; without kLoad, ones.
template <int kTokens, bool kLoad = true>
struct TokenScales {
  float values[kTokens / 4];

  TokenScales() = default;
  __device__ __forceinline__ TokenScales(const BlockScales& scales, int own_token) {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i)
      values[i] = kLoad ? scales.token(own_token + i / 2 * 8 + i % 2) : 1.0F;
  }

  __device__ __forceinline__ float operator()(int i) const { return values[i]; }
};

}  // namespace ng::sm90
