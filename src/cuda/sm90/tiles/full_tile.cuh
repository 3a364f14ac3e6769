// A tile of 128 tokens, which are wgmma's M operand. A thread then needs two token scales for each block of K
// instead of 32, which spares shared memory.
#pragma once

#include "cuda/sm90/tiles/product.cuh"
#include "cuda/sm90/tiles/stages.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4, sums[4j + 2r + e] is token 16 warp + g + 8r and weight row 8j + 2t + e.
template <int kColumns>
struct FullTile {
  static constexpr bool kKeepsStage = false;
  float sums[kColumns / 2] = {};

  __device__ __forceinline__ static int own_token() {
    return static_cast<int>(gpu::thread_index() / 32 * 16) + lane_index() / 4;
  }

  // The product with the weight rows from `first_row` on. `stage` is a shared address in sixteenths.
  template <int kSums>
  __device__ __forceinline__ static void start(float (&block_sums)[kSums], int first_row, uint32_t stage,
                                               int warp, int accumulate = 0) {
    start_product(block_sums, stage + (kColumns + warp / 4 * 64) * kScaleBlock / 16,
                  stage + first_row * kScaleBlock / 16, accumulate);
  }

  // scale_of(weight row in the product, r) is the scale of a sum.
  template <int kSums, class ScaleOf>
  __device__ __forceinline__ void promote(const float (&block_sums)[kSums], int first_row, ScaleOf scale_of) {
    float* own = sums + first_row / 2;
#pragma unroll
    for (int i = 0; i < kSums; ++i) own[i] = fmaf(block_sums[i], scale_of(i / 8 * 16, i / 2 % 2), own[i]);
    pin<kSums>(own);
  }

  // sum = change(sum, its weight row, its token)
  template <class Change>
  __device__ __forceinline__ void transform(Change change) {
    const int row = 2 * (lane_index() % 4), token = own_token();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      sums[i] = change(sums[i], row + i / 4 * 8 + i % 2, token + i / 2 % 2 * 8);
  }
};

}  // namespace ng::sm90
