// The swap-AB main loops for weights that wgmma reads from shared memory.
#pragma once

#include "cuda/sm90/mainloop/k_walk.cuh"

namespace ng::sm90 {

// One half, whose rows may each have their own scales.
template <int kTileM>
__device__ __forceinline__ void multiply_one_half(SwapAbTile<kTileM, 1>& tile, const TileShape& shape,
                                                  int warp, Stage& stage) {
  const int token = tile.own_m();
  const int units[] = {tile.own_n() >> stage.layout.unit_shift,
                       (tile.own_n() + 8) >> stage.layout.unit_shift};
  KWalk walk(shape, stage);
#pragma unroll 1
  do {
    float mma_accum[kTileM / 2];
    tile.start(mma_accum, 0, walk.address(), warp);
    const KTileScales scales = walk.scales();
    const TokenScales<kTileM> token_scales(scales, token);
    const float2 row_scales{scales.weights(units[0]), scales.weights(units[1])};
    walk.look_ahead();
    ptx::wgmma_wait_group<0>(mma_accum);
    walk.move_on();
    tile.promote(mma_accum, 0, row_scales, token_scales);
  } while (walk.more());
}

// Runs the smallest loop from kTokens up that holds the rows.
template <int kTokens, int kTileM>
__device__ __forceinline__ void multiply_two_halves(SwapAbTile<kTileM>& tile, const TileShape& shape,
                                                    int warp, Stage& stage) {
  if constexpr (kTokens < kTileM) {
    if (shape.rows > kTokens)
      return multiply_two_halves<round_up(kTokens + 1, kStepM)>(tile, shape, warp, stage);
  }
  const int token = tile.own_m();
  KWalk walk(shape, stage);
#pragma unroll 1
  do {
    float low[kTokens / 2], high[kTokens / 2];
    tile.start(low, 0, walk.address(), warp);
    tile.start(high, 1, walk.address(), warp);
    const KTileScales scales = walk.scales();
    const TokenScales<kTokens> token_scales(scales, token);
    const float2 low_scale = scales.warp_rows(0, warp), high_scale = scales.warp_rows(1, warp);
    walk.look_ahead();
    ptx::wgmma_wait_group<1>(low);
    tile.promote(low, 0, low_scale, token_scales);
    ptx::wgmma_wait_group<0>(high);
    walk.move_on();
    tile.promote(high, 1, high_scale, token_scales);
  } while (walk.more());
}

}  // namespace ng::sm90
