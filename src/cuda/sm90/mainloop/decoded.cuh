// The main loop for weights that are decoded in registers. Only wgmma's A operand can come from there, so
// every tile is swap-AB. The decoded values are multiplied as they are, and each group's scale is applied
// when its accumulators are promoted.
#pragma once

#include "cuda/sm90/mainloop/k_walk.cuh"

namespace ng::sm90 {

// A step is one group of K for some of the halves: all of them, if the registers hold their accumulators
// twice. Its weights are decoded while the step before it is promoted, on other units of the SM.
template <class Traits, int kTokens, bool kTokenScales, int kTileM, int kHalves>
__device__ __forceinline__ void decode_and_multiply(SwapAbTile<kTileM, kHalves>& tile, const TileShape& shape,
                                                    int warp, Stage& stage) {
  constexpr int kGroups = Traits::kScalesInKTile, kHalfBytes = kHalfN * Traits::kRowBytes;
  constexpr int kAtOnce = kTokens <= kSmallTileM ? kHalves : 1;
  constexpr int kGroupSteps = kHalves / kAtOnce, kSteps = kGroups * kGroupSteps;
  // Whether there are registers for the token scales while an MMA runs, or beside new weights.
  constexpr bool kRoomy = !kTokenScales || kTokens <= (kHalves == 2 ? kSmallTileM : 2 * kStepM);
  const int token = tile.own_m(), row = tile.own_n();
  const FragmentReader<Traits> reader;
  Fragment<Traits::kGroupK> weights[kAtOnce];
  float mma_accum[kAtOnce][kTokens / 2] = {};
  const auto decode = [&](int step) {
    const uint8_t* own_rows = stage.memory() + warp * 16 * Traits::kRowBytes;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      reader.read(weights[i], own_rows + (step % kGroupSteps + i) * kHalfBytes, step / kGroupSteps);
  };

  KWalk walk(shape, stage);
  KTileScales scales;
  decode(0);
#pragma unroll 1
  do {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int group = step / kGroupSteps, first_half = step % kGroupSteps;
      const uint32_t tokens = walk.address() + (kHalves * kHalfBytes + group * Traits::kGroupK) / 16;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        start_mma(mma_accum[i], weights[i], tokens, kSteps > 1 ? walk.in_place() : 0);
      if (step == 0) scales = walk.scales();
      float2 row_scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int unit = row + (first_half + i) * kHalfN;
        row_scales[i] = {scales.weights<kGroups>(unit, tile.kTileN, group),
                         scales.weights<kGroups>(unit + 8, tile.kTileN, group)};
      }
      TokenScales<kTokens, kTokenScales> token_scales;
      if (kRoomy) token_scales = {scales, token};
      if (step + 1 == kSteps) walk.look_ahead();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) ptx::wgmma_wait_group<0>(mma_accum[i]);
      if (step + 1 == kSteps) walk.move_on();

      // After the last K tile there is nothing to decode, but only a short promotion is worth a branch.
      if (kRoomy && (kTokens > 2 * kStepM || step + 1 < kSteps || walk.more())) decode((step + 1) % kSteps);
      if (!kRoomy) token_scales = {scales, token};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        tile.promote(mma_accum[i], first_half + i, row_scales[i], token_scales);
      if (!kRoomy) decode((step + 1) % kSteps);
    }
  } while (walk.more());
  if (!kTokenScales && shape.token_scales == TokenScaling::kConstant)
    transform(tile, [&](float sum, int, int m) { return sum * scales.token(m); });
}

// The common size of group has more loops: one for kFewer tokens, and ones that leave out constant token
// scales.
template <class Traits, int kFewer, int kTokens, class Tile>
__device__ __forceinline__ void multiply_decoded(Tile& tile, const TileShape& shape, int warp, Stage& stage) {
  if constexpr (Traits::kScalesInKTile == 1) {
    if constexpr (kFewer < kTokens) {
      if (shape.rows <= kFewer) return multiply_decoded<Traits, kFewer, kFewer>(tile, shape, warp, stage);
    }
    if (shape.token_scales != TokenScaling::kByKTile)
      return decode_and_multiply<Traits, kTokens, false>(tile, shape, warp, stage);
  }
  decode_and_multiply<Traits, kTokens, true>(tile, shape, warp, stage);
}

}  // namespace ng::sm90
