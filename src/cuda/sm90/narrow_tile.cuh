// The block-scaled product of 256 weight rows and up to 64 tokens. Weights are wgmma's M operand, so the
// width can follow the row count. Math warp w owns rows 16w to 16w + 15 of both halves of the weights.
#pragma once

#include "cuda/sm90/product.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4,
// sums[half][4j + 2r + e] is row g + 8r of the warp and token kFirst + 8j + 2t + e of the job.
template <int kWidth, int kFirst = 0>
struct NarrowTile {
  float sums[2][kWidth / 2] = {};

  __device__ __forceinline__ static int own_token() { return kFirst + 2 * (lane_index() % 4); }

  // `stage` is a shared address in sixteenths.
  template <int kSums>
  __device__ __forceinline__ static void start(float (&block_sums)[kSums], int half, uint32_t stage,
                                               int warp) {
    start_product(block_sums, stage + (half * kScaleBlock + warp / 4 * 64) * kScaleBlock / 16,
                  stage + (kWeightBytes + kFirst * kScaleBlock) / 16);
  }

  // kPending: products started after this one.
  template <int kPending, int kSums>
  __device__ __forceinline__ void promote(float (&block_sums)[kSums], int half, const float* scale_row) {
    float4 scales[ceil_div(kSums, 8)];
#pragma unroll
    for (int step = 0; step < ceil_div(kSums, 8); ++step) {
      scales[step] = reinterpret_cast<const float4*>(scale_row + kFirst + step * kRowStep)[lane_index() % 4];
    }
    ptx::wgmma_wait_group<kPending>(block_sums);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float4& four = scales[i / 8];
      const float scale = i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
      sums[half][i] = fmaf(block_sums[i], scale, sums[half][i]);
    }
  }
};

// Runs the narrowest loop from kTokens up that holds `rows`. The caller releases the last stage.
template <int kTokens, int kWidth>
__device__ __forceinline__ void multiply(const MoeParams& params, NarrowTile<kWidth>& tile,
                                         const TileShape& shape, int warp, Cursor& stage) {
  if constexpr (kTokens < kWidth) {
    if (shape.rows > kTokens)
      return multiply<round_up(kTokens + 1, kRowStep)>(params, tile, shape, warp, stage);
  }
  for_each_block(params, shape, stage, [&](const uint8_t* memory, uint32_t address) {
    float low[kTokens / 2], high[kTokens / 2];
    tile.start(low, 0, address, warp);
    tile.start(high, 1, address, warp);
    tile.template promote<1>(low, 0, scale_row(params, memory, 0));
    tile.template promote<0>(high, 1, scale_row(params, memory, shape.high_scale_row(16 * warp)));
  });
}

}  // namespace ng::sm90
