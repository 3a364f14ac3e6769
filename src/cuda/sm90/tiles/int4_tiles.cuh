// The main loop for int4 weights, and its families of tiles. Only wgmma's M operand can come from registers,
// so every tile is a narrow one. The integers are multiplied as they are, and each group's scale is applied
// when its sums are promoted.
#pragma once

#include "cuda/sm90/tiles/narrow_tile.cuh"

namespace ng::sm90 {

// A step is one group of K for some of the halves: all of them, if the registers hold their sums twice. Its
// weights are converted while the step before it is promoted, on other units of the SM.
template <int kTokens, int kGroup, bool kTokenScales, int kWidth, int kHalves>
__device__ __forceinline__ void multiply_int4(NarrowTile<kWidth, kHalves>& tile, const TileShape& shape,
                                              int warp, Stage& stage) {
  constexpr int kHalfBytes = kScaleBlock * Int4Reader::kRowBytes;
  constexpr int kAtOnce = kTokens <= kNarrowWidth ? kHalves : 1;
  constexpr int kGroupSteps = kHalves / kAtOnce, kSteps = kScaleBlock / kGroup * kGroupSteps;
  // Whether there are registers for the token scales while a product runs, or beside new weights.
  constexpr bool kRoomy = !kTokenScales || kTokens <= (kHalves == 2 ? kNarrowWidth : 2 * kRowStep);
  const int token = tile.own_token(), row = tile.own_row();
  const Int4Reader reader;
  HeldRows<kGroup> weights[kAtOnce];
  float block_sums[kAtOnce][kTokens / 2] = {};
  const auto convert = [&](int step) {
    const uint8_t* own_rows = stage.memory() + warp * 16 * Int4Reader::kRowBytes;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      reader.read(weights[i], own_rows + (step % kGroupSteps + i) * kHalfBytes, step / kGroupSteps);
  };

  BlockWalk walk(shape, stage);
  BlockScales scales;
  convert(0);
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int group = step / kGroupSteps, first_half = step % kGroupSteps;
      const uint32_t tokens = walk.address() + (kHalves * kHalfBytes + group * kGroup) / 16;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        start_product(block_sums[i], weights[i], tokens, kSteps > 1 ? walk.in_place() : 0);
      if (step == 0) scales = walk.scales();
      const auto scale = [&](int unit) {
        return kGroup == kScaleBlock ? scales.weights(unit)
                                     : scales.weights(unit, kHalves * kScaleBlock, group);
      };
      float2 row_scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        row_scales[i] = {scale(row + (first_half + i) * kScaleBlock),
                         scale(row + (first_half + i) * kScaleBlock + 8)};
      TokenScales<kTokens, kTokenScales> token_scales;
      if (kRoomy) token_scales = {scales, token};
      if (step + 1 == kSteps) walk.look_ahead();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) ptx::wgmma_wait_group<0>(block_sums[i]);
      if (step + 1 == kSteps) walk.move_on();

      // After a tile's last block there is nothing to convert, but only a short promotion is worth a branch.
      if (kRoomy && (kTokens > 2 * kRowStep || step + 1 < kSteps || walk.more()))
        convert((step + 1) % kSteps);
      if (!kRoomy) token_scales = {scales, token};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        tile.promote(block_sums[i], first_half + i, row_scales[i], token_scales);
      if (!kRoomy) convert((step + 1) % kSteps);
    }
  } while (walk.more());
  if (!kTokenScales && shape.token_scales == TokenScaling::kConstant)
    tile.transform([&](float sum, int, int of) { return sum * scales.token(of); });
}

// 128 weight rows by up to 64 tokens, or 256 by up to 128.
template <int kWeightRows, int kGroupSize>
struct Int4Tiles {
  static constexpr int kColumns = kWeightRows;
  static constexpr int kRowBytes = kScaleBlock / 2;
  static constexpr int kGroup = kGroupSize;
  static constexpr int kHalves = kWeightRows / kScaleBlock;

  template <class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, Stage& stage, Finish finish) {
    if (shape.rows <= kRowStep) {
      NarrowTile<kRowStep, kHalves> tile;
      multiply<kRowStep, kRowStep>(tile, shape, warp, stage);
      finish(tile);
    } else if (kHalves == 1 || shape.rows <= kNarrowWidth) {
      NarrowTile<kNarrowWidth, kHalves> tile;
      multiply<2 * kRowStep, kNarrowWidth>(tile, shape, warp, stage);
      finish(tile);
    } else if constexpr (kHalves == 2) {
      NarrowTile<kFullRows, kHalves> tile;
      multiply<6 * kRowStep, kFullRows>(tile, shape, warp, stage);
      finish(tile);
    }
  }

 private:
  // The common group size has more loops: one for fewer tokens, and ones that leave out constant token
  // scales.
  template <int kFewer, int kTokens, class Tile>
  __device__ __forceinline__ static void multiply(Tile& tile, const TileShape& shape, int warp,
                                                  Stage& stage) {
    if constexpr (kGroup == kScaleBlock) {
      if constexpr (kFewer < kTokens) {
        if (shape.rows <= kFewer) return multiply<kFewer, kFewer>(tile, shape, warp, stage);
      }
      if (shape.token_scales != TokenScaling::kByBlock)
        return multiply_int4<kTokens, kGroup, false>(tile, shape, warp, stage);
    }
    multiply_int4<kTokens, kGroup, true>(tile, shape, warp, stage);
  }
};

}  // namespace ng::sm90
