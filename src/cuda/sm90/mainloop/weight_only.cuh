// The main loop for 16-bit tokens. Weights become that type in registers, scale included, and the tensor core
// keeps the sums, which it does in FP32 for such operands. So there is no promotion.
#pragma once

#include "cuda/sm90/mainloop/k_walk.cuh"
#include "cuda/sm90/mainloop/scaled_rows.cuh"

namespace ng::sm90 {

// A tile's tables, as decode_halves reads them.
template <class Config>
struct TileTables {
  const TileShape& shape;
  KTileScales scales;

  __device__ __forceinline__ bool has_scales() const { return shape.row_scales.exist(); }
  __device__ __forceinline__ bool has_zeros() const { return shape.row_zeros.exist(); }
  __device__ __forceinline__ ng_format dtype() const { return shape.row_scales.dtype; }
  __device__ __forceinline__ const uint8_t* scale(int half, int r) const {
    return shape.row_scales.address<Config>(half, r, scales);
  }
  __device__ __forceinline__ const uint8_t* zero(int half, int r) const {
    return shape.row_zeros.address<Config>(half, r, scales);
  }
};

template <class Config, int kTokens, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_weight_only(SwapAbTile<kTileM, kHalves>& tile,
                                                     const TileShape& shape, int warp, Stage& stage) {
  constexpr int kAtOnce = kTokens <= kSmallTileM ? kHalves : 1;
  float sums[kHalves][kTokens / 2] = {};
#pragma unroll
  for (auto& half : sums) pin<kTokens / 2>(half);
  BatchWalk walk(shape, stage);
#pragma unroll 1
  do {
    walk.start_batch();
#pragma unroll 1
    do {
      const uint32_t tokens = (ptx::shared_address(walk.memory()) + Config::kTileN * Config::kRowBytes) / 16;
#pragma unroll
      for (int first = 0; first < kHalves; first += kAtOnce) {
        WideFragment weights[kAtOnce];
        decode_halves<Config>(weights, first, TileTables<Config>{shape, walk.scales()},
                              walk.memory() + 16 * warp * Config::kRowBytes);
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < 8; ++step) {
          const uint64_t b =
              ptx::wgmma_descriptor(tokens + step / 4 * stage.layout.panel_sixteenths + step % 4 * 2);
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            wide_mma<Config::kMma>(sums[first + i], weights[i].steps[step], b, 1);
        }
        ptx::wgmma_commit_group();
        if (first + kAtOnce == kHalves) walk.wait_for_next();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) ptx::wgmma_wait_group<0>(sums[first + i]);
      }
      walk.move_on();
    } while (walk.more_in_batch());
  } while (walk.more());

#pragma unroll
  for (int i = 0; i < kHalves * kTokens / 2; ++i) {
    const int half = i / (kTokens / 2), own = i % (kTokens / 2);
    tile.accum[half * tile.kHalfSize + own] = sums[half][own] * ScaledRows<Config>::Scaled::kUnit;
  }
  pin<kHalves * kTileM / 2>(tile.accum);
}

}  // namespace ng::sm90
