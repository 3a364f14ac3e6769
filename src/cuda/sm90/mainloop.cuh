// The block-scaled product of 256 weight rows and up to kMaxWidth tokens. Weights are wgmma's M operand, so
// the width can follow the tile's row count. Math warp w owns rows 16w to 16w + 15 of both halves of the
// weights.
#pragma once

#include "cuda/sm90/product.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4, sums[half][4j + 2r + e] is row g + 8r of the warp and token 8j + 2t +
// e.
template <int kWidth>
struct Tile {
  float sums[2][kWidth / 2] = {};
};

struct MathPosition {
  uint32_t warpgroup_offset;  // of its weight rows in a half, in sixteenths
  int scale_offset[2];        // of this warp's scales for each half, in a stage
};

// kPending: products started after this one.
template <int kPending, int kSums, int kTileSums>
__device__ __forceinline__ void promote(float (&sums)[kTileSums], float (&block_sums)[kSums],
                                        const float4* scales) {
  constexpr int kSteps = ceil_div(kSums, 8);
  constexpr int kEarly = kSums > 64 ? 1 : 4;  // scales that the registers can hold during the wait
  float4 scale[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps && step < kEarly; ++step) scale[step] = scales[4 * step];
  ptx::wgmma_wait_group<kPending>(block_sums);
#pragma unroll
  for (int step = kEarly; step < kSteps; ++step) scale[step] = scales[4 * step];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float4& four = scale[i / 8];
    const float factor = i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
    sums[i] = fmaf(block_sums[i], factor, sums[i]);
  }
  pin(sums);
}

// While one warpgroup promotes, the other has the tensor cores. The last stage is left for the caller to
// release.
template <int kTokens, int kWidth>
__device__ __forceinline__ void multiply_width(const MoeParams& params, Tile<kWidth>& tile, int k_blocks,
                                               const MathPosition& position, Cursor& stage) {
  auto& ring = control().stage_ring;
  const int own = lane_index() % 4;
#pragma unroll 1
  while (true) {
    const uint8_t* memory = stage_at(params, stage.slot);
    const uint32_t weights = ptx::shared_address(memory) / 16 + position.warpgroup_offset;
    const uint32_t tokens = (ptx::shared_address(memory) + kWeightBytes) / 16;
    const auto* low_scales = reinterpret_cast<const float4*>(memory + position.scale_offset[0]) + own;
    const auto* high_scales = reinterpret_cast<const float4*>(memory + position.scale_offset[1]) + own;
    ring.wait_full(stage);
    float low[kTokens / 2];
    start_product(low, weights, tokens);
    if constexpr (kWidth <= kNarrowWidth) {
      float high[kTokens / 2];
      start_product(high, weights + kWeightBytes / 2 / 16, tokens);
      promote<1>(tile.sums[0], low, low_scales);
      promote<0>(tile.sums[1], high, high_scales);
    } else {
      promote<0>(tile.sums[0], low, low_scales);
      start_product(low, weights + kWeightBytes / 2 / 16, tokens);
      promote<0>(tile.sums[1], low, high_scales);
    }
    if (--k_blocks == 0) break;
    ring.release(stage);
    stage.advance(params.stages);
  }
}

// Runs the narrowest loop from kTokens up that holds `rows`.
template <int kTokens, int kWidth>
__device__ __forceinline__ void multiply(const MoeParams& params, Tile<kWidth>& tile, int rows, int k_blocks,
                                         const MathPosition& position, Cursor& stage) {
  if constexpr (kTokens < kWidth) {
    if (rows > kTokens) {
      return multiply<round_up(kTokens + 1, kRowStep)>(params, tile, rows, k_blocks, position, stage);
    }
  }
  multiply_width<kTokens>(params, tile, k_blocks, position, stage);
}

}  // namespace ng::sm90
