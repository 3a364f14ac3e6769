// A tile whose tokens are wgmma's M operand. A thread then needs only two token scales for each block of K.
#pragma once

#include "cuda/sm90/tiles/product.cuh"
#include "cuda/sm90/tiles/stages.cuh"

namespace ng::sm90 {

// A warpgroup has 64 tokens by kColumns weight rows. The second has the next 64 tokens, or, in a tile of only
// 64, the next weight rows. With g = lane / 4 and t = lane % 4, sums[4j + 2r + e] is the warp's token g + 8r
// and the warpgroup's weight row 8j + 2t + e.
template <int kColumns, int kTokens = kFullRows>
struct FullTile {
  static constexpr bool kIsLast = true;
  static constexpr bool kSideBySide = kTokens < kFullRows;
  float sums[kColumns / 2] = {};

  __device__ __forceinline__ static int own_token() {
    return static_cast<int>(gpu::thread_index() / 32 * 16 % kTokens) + lane_index() / 4;
  }
  __device__ __forceinline__ static int own_row() {
    return (kSideBySide ? static_cast<int>(gpu::thread_index() / 128 * kColumns) : 0) +
           2 * (lane_index() % 4);
  }

  // The product with the weight rows from `first_row` on. `stage` is a shared address in sixteenths.
  template <int kSums>
  __device__ __forceinline__ static void start(float (&block_sums)[kSums], int first_row, uint32_t stage,
                                               int warp, int accumulate = 0) {
    const int tokens = kSideBySide ? 2 * kColumns : kColumns + warp / 4 * 64;
    const int weights = first_row + (kSideBySide ? warp / 4 * kColumns : 0);
    start_product(block_sums, stage + tokens * kScaleBlock / 16, stage + weights * kScaleBlock / 16,
                  accumulate);
  }

  // scales_of(weight row) has the scales of the thread's two tokens.
  template <int kSums, class ScalesOf>
  __device__ __forceinline__ void promote(const float (&block_sums)[kSums], int first_row,
                                          ScalesOf scales_of) {
    float* own = sums + first_row / 2;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float2 scales = scales_of(first_row + i / 8 * 16);
      own[i] = fmaf(block_sums[i], i / 2 % 2 == 0 ? scales.x : scales.y, own[i]);
    }
    pin<kSums>(own);
  }

  // sum = change(sum, its weight row, its token)
  template <class Change>
  __device__ __forceinline__ void transform(Change change) {
    const int row = own_row(), token = own_token();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      sums[i] = change(sums[i], row + i / 4 * 8 + i % 2, token + i / 2 % 2 * 8);
  }
};

// 64 tokens by 128 weight rows, which lie in one scale block.
using ShortTile = FullTile<kScaleBlock / 2, kNarrowWidth>;

}  // namespace ng::sm90
