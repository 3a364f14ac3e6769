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

// Decodes kAtOnce halves of the K tile that `walk` has come to, from `first` on.
template <class Config, int kAtOnce>
__device__ __forceinline__ void decode_k_tile(WideFragment (&weights)[kAtOnce], int first,
                                              const TileShape& shape, const BatchWalk& walk, int warp) {
  decode_halves<Config>(weights, first, TileTables<Config>{shape, walk.scales()},
                        walk.memory() + 16 * warp * Config::kRowBytes);
}

template <class Config, int kAtOnce, int kSize>
__device__ __forceinline__ void start_k_tile(float (*sums)[kSize], const WideFragment (&weights)[kAtOnce],
                                             const BatchWalk& walk, const StageLayout& layout) {
  const uint32_t tokens = (ptx::shared_address(walk.memory()) + Config::kTileN * Config::kRowBytes) / 16;
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    const uint64_t b = ptx::wgmma_descriptor(tokens + step / 4 * layout.panel_sixteenths + step % 4 * 2);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) wide_mma<Config::kMma>(sums[i], weights[i].steps[step], b, 1);
  }
  ptx::wgmma_commit_group();
}

// One warpgroup decodes while the other has the tensor cores.
template <class Config, int kHalves, int kSize>
__device__ __forceinline__ void decode_and_multiply(float (&sums)[kHalves][kSize], const TileShape& shape,
                                                    int warp, BatchWalk& walk, const StageLayout& layout) {
  constexpr int kAtOnce = 2 * kSize <= kSmallTileM ? kHalves : 1;
#pragma unroll 1
  do {
    walk.start_batch();
#pragma unroll 1
    do {
#pragma unroll
      for (int first = 0; first < kHalves; first += kAtOnce) {
        WideFragment weights[kAtOnce];
        decode_k_tile<Config>(weights, first, shape, walk, warp);
        start_k_tile<Config>(sums + first, weights, walk, layout);
        if (first + kAtOnce == kHalves) walk.wait_for_next();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) ptx::wgmma_wait_group<0>(sums[first + i]);
      }
      walk.move_on();
    } while (walk.more_in_batch());
  } while (walk.more());
}

// A tall tile has one half, and registers to decode its next K tile while the MMAs run. After the last K tile
// it decodes that again, which saves a branch.
template <class Config, int kSize>
__device__ __forceinline__ void decode_ahead(float (&sums)[1][kSize], const TileShape& shape, int warp,
                                             BatchWalk& walk, const StageLayout& layout) {
  const auto step = [&](const WideFragment(&own)[1], WideFragment(&next)[1]) NG_INLINE {
    start_k_tile<Config>(sums, own, walk, layout);
    walk.look_into_next();
    decode_k_tile<Config>(next, 0, shape, walk, warp);
    ptx::wgmma_wait_group<0>(sums[0]);
    walk.release_previous();
    return walk.more();
  };
  WideFragment even[1], odd[1];
  walk.start_batch();
  decode_k_tile<Config>(even, 0, shape, walk, warp);
#pragma unroll 1
  while (step(even, odd) && step(odd, even)) {
  }
}

template <class Config, int kTokens, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_weight_only(SwapAbTile<kTileM, kHalves>& tile,
                                                     const TileShape& shape, int warp, Stage& stage) {
  float sums[kHalves][kTokens / 2] = {};
#pragma unroll
  for (auto& half : sums) pin<kTokens / 2>(half);
  BatchWalk walk(shape, stage);
  if constexpr (Config::kMostRows == kTallTileM && kTokens > kSmallTileM) {
    decode_ahead<Config>(sums, shape, warp, walk, stage.layout);
  } else {
    decode_and_multiply<Config>(sums, shape, warp, walk, stage.layout);
  }

#pragma unroll
  for (int i = 0; i < kHalves * kTokens / 2; ++i) {
    const int half = i / (kTokens / 2), own = i % (kTokens / 2);
    tile.accum[half * tile.kHalfSize + own] = sums[half][own] * ScaledRows<Config>::Scaled::kUnit;
  }
  pin<kHalves * kTileM / 2>(tile.accum);
}

}  // namespace ng::sm90
