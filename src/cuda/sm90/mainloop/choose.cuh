// Which main loop a tile gets, by its kernel and its rows. Each of these multiplies, and then calls
// consumer.finish(accumulators): twice, if the rows took two sets.
#pragma once

#include "cuda/sm90/mainloop/decoded.cuh"
#include "cuda/sm90/mainloop/direct.cuh"
#include "cuda/sm90/mainloop/swap_ab.cuh"

namespace ng::sm90 {

// Up to 64 rows by 128.
template <int kTileM = kStepM, class Consumer>
__device__ __forceinline__ void run_small_m(const TileShape& shape, int warp, Stage& stage,
                                            Consumer& consumer) {
  if constexpr (kTileM < kSmallTileM) {
    if (shape.rows > kTileM) return run_small_m<2 * kTileM>(shape, warp, stage, consumer);
  }
  if (kTileM == kSmallTileM && stage.layout.unit_shift != 0) {
    Direct64x128 tile;
    multiply_batches(tile, shape, warp, stage);
    return consumer.finish(tile);
  }
  SwapAbTile<kTileM, 1> tile;
  multiply_one_half(tile, shape, warp, stage);
  consumer.finish(tile);
}

// Always 128 rows.
template <class Config, class AnyStage, class Consumer>
__device__ __forceinline__ void run_large_m(const TileShape& shape, int warp, AnyStage& stage,
                                            Consumer& consumer) {
  DirectTile<Config::kTileN> tile;
  if constexpr (Config::has(kUnpromoted)) {
    multiply_unpromoted(tile, shape, warp, stage);
  } else if (stage.layout.batch_bytes == 0) {
    multiply_batches<false>(tile, shape, warp, stage);  // every scale is late
  } else {
    multiply_batches(tile, shape, warp, stage);
  }
  consumer.finish(tile);
}

// Up to 144 rows by 256.
template <class Consumer>
__device__ __forceinline__ void run_variable_m(const TileShape& shape, int warp, Stage& stage,
                                               Consumer& consumer) {
  if (shape.rows <= kStepM) {
    SwapAbTile<kStepM> tile;
    multiply_two_halves<8>(tile, shape, warp, stage);
    consumer.finish(tile);
  } else if (shape.rows <= kSmallTileM) {
    SwapAbTile<kSmallTileM> tile;
    multiply_two_halves<2 * kStepM>(tile, shape, warp, stage);
    consumer.finish(tile);
  } else {
    DirectTile<kMaxTileN> tile;
    Overflow overflow;
    if (shape.rows > kFullTileM || shape.block_end != kScaleBlock) {
      multiply_ragged<true>(tile, overflow, shape, warp, stage);
      consumer.finish(overflow);
    } else if (shape.rows == kFullTileM) {
      multiply_batches(tile, shape, warp, stage);
    } else {
      multiply_ragged<false>(tile, overflow, shape, warp, stage);
    }
    consumer.finish(tile);
  }
}

// Up to 64 rows by 128, or up to 128 by 256.
template <class Config, class Consumer>
__device__ __forceinline__ void run_decoded(const TileShape& shape, int warp, Stage& stage,
                                            Consumer& consumer) {
  using Traits = typename Config::Traits;
  constexpr int kHalves = Config::kTileN / kHalfN;
  if (shape.rows <= kStepM) {
    SwapAbTile<kStepM, kHalves> tile;
    multiply_decoded<Traits, kStepM, kStepM>(tile, shape, warp, stage);
    consumer.finish(tile);
  } else if (kHalves == 1 || shape.rows <= kSmallTileM) {
    SwapAbTile<kSmallTileM, kHalves> tile;
    multiply_decoded<Traits, 2 * kStepM, kSmallTileM>(tile, shape, warp, stage);
    consumer.finish(tile);
  } else if constexpr (kHalves == 2) {
    SwapAbTile<kFullTileM, kHalves> tile;
    multiply_decoded<Traits, 6 * kStepM, kFullTileM>(tile, shape, warp, stage);
    consumer.finish(tile);
  }
}

template <class Config, class AnyStage, class Consumer>
__device__ __forceinline__ void run_tile(const TileShape& shape, int warp, AnyStage& stage,
                                         Consumer& consumer) {
  if constexpr (Config::kNeedsDecoding) {
    run_decoded<Config>(shape, warp, stage, consumer);
  } else if constexpr (Config::kFamily == Family::kSmallM) {
    run_small_m(shape, warp, stage, consumer);
  } else if constexpr (Config::kFamily == Family::kLargeM) {
    run_large_m<Config>(shape, warp, stage, consumer);
  } else {
    run_variable_m(shape, warp, stage, consumer);
  }
}

}  // namespace ng::sm90
