// The main loops for e4m3 weights, and the families of tiles that kernels are made from. A family's run()
// picks a tile for the row count, multiplies, and calls finish(tile), twice if the rows took two.
#pragma once

#include "cuda/sm90/tiles/full_loops.cuh"
#include "cuda/sm90/tiles/narrow_tile.cuh"

namespace ng::sm90 {

// Weights by tokens, for a narrow tile. `stage` is a shared address in sixteenths.
template <int kHalves, int kFirst, int kSums>
__device__ __forceinline__ void start_narrow(float (&block_sums)[kSums], int half, uint32_t stage, int warp) {
  start_product(block_sums, stage + (half * kScaleBlock + warp / 4 * 64) * kScaleBlock / 16,
                stage + (kHalves * kScaleBlock + kFirst) * kScaleBlock / 16);
}

// One half, whose rows may each have their own scales.
template <int kWidth>
__device__ __forceinline__ void multiply_slim(NarrowTile<kWidth, 1>& tile, const TileShape& shape, int warp,
                                              Stage& stage) {
  const int token = tile.own_token();
  const int units[] = {tile.own_row() >> stage.layout.unit_shift,
                       (tile.own_row() + 8) >> stage.layout.unit_shift};
  BlockWalk walk(shape, stage);
#pragma unroll 1
  do {
    float block_sums[kWidth / 2];
    start_narrow<1, 0>(block_sums, 0, walk.address(), warp);
    const BlockScales scales = walk.scales();
    const TokenScales<kWidth> token_scales(scales, token);
    const float2 row_scales{scales.weights(units[0]), scales.weights(units[1])};
    walk.look_ahead();
    ptx::wgmma_wait_group<0>(block_sums);
    walk.move_on();
    tile.promote(block_sums, 0, row_scales, token_scales);
  } while (walk.more());
}

// The scale of a warp's sixteen weight rows in one half, where they share it.
__device__ __forceinline__ float2 warp_scale(const BlockScales& scales, int half, int warp) {
  const float scale = scales.weights(half * kMathWarps + warp);
  return {scale, scale};
}

// Two halves. Runs the narrowest loop from kTokens up that holds the rows.
template <int kTokens, int kWidth>
__device__ __forceinline__ void multiply(NarrowTile<kWidth>& tile, const TileShape& shape, int warp,
                                         Stage& stage) {
  if constexpr (kTokens < kWidth) {
    if (shape.rows > kTokens) return multiply<round_up(kTokens + 1, kRowStep)>(tile, shape, warp, stage);
  }
  const int token = tile.own_token();
  BlockWalk walk(shape, stage);
#pragma unroll 1
  do {
    float low[kTokens / 2], high[kTokens / 2];
    start_narrow<2, 0>(low, 0, walk.address(), warp);
    start_narrow<2, 0>(high, 1, walk.address(), warp);
    const BlockScales scales = walk.scales();
    const TokenScales<kTokens> token_scales(scales, token);
    const float2 low_scale = warp_scale(scales, 0, warp), high_scale = warp_scale(scales, 1, warp);
    walk.look_ahead();
    ptx::wgmma_wait_group<1>(low);
    tile.promote(low, 0, low_scale, token_scales);
    ptx::wgmma_wait_group<0>(high);
    walk.move_on();
    tile.promote(high, 1, high_scale, token_scales);
  } while (walk.more());
}

// Where tokens are wgmma's M operand: the scales of a thread's two tokens, with one unit of weight rows.
__device__ __forceinline__ float2 token_pair_scales(const BlockScales& scales, int unit, int own_token) {
  const float weights = scales.weights(unit);
  return {weights * scales.token(own_token), weights * scales.token(own_token + 8)};
}

// A group's last tile, for which memory is mostly the limit. There this short loop is faster than
// multiply_batches.
__device__ __forceinline__ void multiply(FullTile<kTileColumns>& tile, const TileShape& shape, int warp,
                                         Stage& stage) {
  const int token = tile.own_token();
  float block_sums[kScaleBlock / 2] = {};
  BlockWalk walk(shape, stage);
#pragma unroll 1
  do {
    BlockScales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tile.start(block_sums, half * kScaleBlock, walk.address(), warp, walk.in_place());
      if (half == 0) scales = walk.scales();
      const float2 own_scales = token_pair_scales(scales, half * kScaleBlock / kUnitRows, token);
      if (half == 1) walk.look_ahead();
      ptx::wgmma_wait_group<0>(block_sums);
      if (half == 1) walk.move_on();
      tile.promote(block_sums, half * kScaleBlock, [&](int) { return own_scales; });
    }
  } while (walk.more());
}

// The tokens after the first 128. With them, a group that is a little over need not load its weights twice.
using Overflow = NarrowTile<kMaxWidth - kFullRows, 2, kFullRows>;

// A full tile with overflow, and with a high half that may straddle two scale blocks, as up does when I is no
// multiple of 128.
__device__ __forceinline__ void multiply(FullTile<kTileColumns>& tile, Overflow& overflow,
                                         const TileShape& shape, int warp, Stage& stage) {
  const int token = tile.own_token(), overflow_token = overflow.own_token();
  BlockWalk walk(shape, stage);
  float block_sums[kScaleBlock / 2] = {};
#pragma unroll 1
  do {
    BlockScales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float overflow_sums[kRowStep / 2];
      start_narrow<2, kFullRows>(overflow_sums, half, walk.address(), warp);
      tile.start(block_sums, half * kScaleBlock, walk.address(), warp, walk.in_place());
      if (half == 0) scales = walk.scales();
      const TokenScales<kRowStep> overflow_scales(scales, overflow_token);
      const float2 row_scales = warp_scale(scales, half, warp);
      ptx::wgmma_wait_group<1>(overflow_sums);
      overflow.promote(overflow_sums, half, row_scales, overflow_scales);
      const float2 first = token_pair_scales(scales, half * kScaleBlock / kUnitRows, token);
      const float2 last = token_pair_scales(scales, kTileColumns / kUnitRows - 1, token);
      if (half == 1) walk.look_ahead();
      ptx::wgmma_wait_group<0>(block_sums);
      if (half == 1) walk.move_on();
      tile.promote(block_sums, half * kScaleBlock,
                   [&](int row) { return half == 0 || row - kScaleBlock < shape.block_end ? first : last; });
    }
  } while (walk.more());
}

template <int kWeightRows>
struct Fp8Family {
  static constexpr int kColumns = kWeightRows;
  static constexpr int kRowBytes = kScaleBlock;
  static constexpr int kGroup = kScaleBlock;
};

// 128 weight rows by up to 64 tokens.
struct Fp8SlimTiles : Fp8Family<kScaleBlock> {
  template <int kWidth = kRowStep, class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, Stage& stage, Finish finish) {
    if constexpr (kWidth < kNarrowWidth) {
      if (shape.rows > kWidth) return run<2 * kWidth>(shape, warp, stage, finish);
    }
    if (kWidth == kNarrowWidth && stage.layout.unit_shift != 0) {
      ShortTile tile;
      multiply_batches(tile, shape, warp, stage);
      return finish(tile);
    }
    NarrowTile<kWidth, 1> tile;
    multiply_slim(tile, shape, warp, stage);
    finish(tile);
  }
};

// Always 128 tokens.
template <int kWeightRows, bool kPromotes>
struct Fp8FullTiles : Fp8Family<kWeightRows> {
  template <class AnyStage, class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, AnyStage& stage,
                                             Finish finish) {
    FullTile<kWeightRows> tile;
    if constexpr (!kPromotes) {
      multiply_unpromoted(tile, shape, warp, stage);
    } else if (stage.layout.batch_bytes == 0) {
      multiply_batches<false>(tile, shape, warp, stage);  // every scale is 1
    } else {
      multiply_batches(tile, shape, warp, stage);
    }
    finish(tile);
  }
};

// 256 weight rows by up to 144 tokens.
struct Fp8MixedTiles : Fp8Family<kTileColumns> {
  template <class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, Stage& stage, Finish finish) {
    if (shape.rows <= kRowStep) {
      NarrowTile<kRowStep> tile;
      multiply<8>(tile, shape, warp, stage);
      finish(tile);
    } else if (shape.rows <= kNarrowWidth) {
      NarrowTile<kNarrowWidth> tile;
      multiply<2 * kRowStep>(tile, shape, warp, stage);
      finish(tile);
    } else {
      FullTile<kTileColumns> tile;
      if (shape.rows > kFullRows || shape.block_end != kScaleBlock) {
        Overflow overflow;
        multiply(tile, overflow, shape, warp, stage);
        finish(overflow);
      } else if (shape.rows == kFullRows) {
        multiply_batches(tile, shape, warp, stage);
      } else {
        multiply(tile, shape, warp, stage);
      }
      finish(tile);
    }
  }
};

}  // namespace ng::sm90
