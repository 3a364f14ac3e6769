// Which main loop a tile gets, by its kernel and its rows. Each of these multiplies, and then calls
// consumer.finish(accumulators): twice, if the rows took two sets.
#pragma once

#include "cuda/sm90/mainloop/direct.cuh"
#include "cuda/sm90/mainloop/folded.cuh"
#include "cuda/sm90/mainloop/grouped.cuh"
#include "cuda/sm90/mainloop/swap_ab.cuh"
#include "cuda/sm90/mainloop/weight_only.cuh"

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

// The rows of the loop that follows one of `tokens`.
template <class Config>
constexpr int next_loop(int tokens) {
  if (tokens >= kFullTileM) return least(tokens + kSmallTileM, Config::kMostRows);
  if (Config::has(kEveryLoop)) return round_up(tokens + 1, kStepM);
  return tokens + least(tokens, 2 * kStepM);
}

// Runs the smallest loop from kTokens up that holds the rows.
template <class Config, int kTokens, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_decoded(SwapAbTile<kTileM, kHalves>& tile, const TileShape& shape,
                                                 int warp, Stage& stage) {
  if constexpr (kTokens < kTileM) {
    if (shape.rows > kTokens)
      return multiply_decoded<Config, next_loop<Config>(kTokens)>(tile, shape, warp, stage);
  }
  const auto multiply = [&](auto token_scales) NG_INLINE {
    if constexpr (Config::kWeightOnly) {
      multiply_weight_only<Config, kTokens>(tile, shape, warp, stage);
    } else if constexpr (Config::kFoldsScales) {
      multiply_folded<kTokens, token_scales(), !Config::has(kUnpromoted)>(tile, shape, warp, stage);
    } else {
      multiply_grouped<typename Config::Traits, kTokens, token_scales()>(tile, shape, warp, stage);
    }
  };
  if constexpr (Config::has(kUnpromoted) || Config::kWeightOnly) {
    multiply(std::false_type{});
  } else if constexpr (Config::has(kEveryLoop) || Config::kScalesInKTile == 1 || kTokens > kMaxTileM) {
    shape.token_scales == TokenScaling::kByKTile ? multiply(std::true_type{}) : multiply(std::false_type{});
  } else {
    multiply(std::true_type{});
  }
}

// Each size of accumulators has an epilogue of its own, so there are few.
template <class Config, int kFewest = Config::has(kEveryLoop) ? kStepM / 2 : kStepM, int kTileM = kStepM,
          class Consumer>
__device__ __forceinline__ void run_decoded(const TileShape& shape, int warp, Stage& stage,
                                            Consumer& consumer) {
  if constexpr (kTileM < Config::kMostRows) {
    constexpr int kLarge = Config::kMostRows == kTallTileM ? 2 * kTileM : kMaxTileM;
    constexpr int kNext = least(kTileM == kStepM ? kSmallTileM : kLarge, Config::kMostRows);
    if (shape.rows > kTileM)
      return run_decoded<Config, next_loop<Config>(kTileM), kNext>(shape, warp, stage, consumer);
  }
  SwapAbTile<kTileM, Config::kTileN / kHalfN> tile;
  multiply_decoded<Config, kFewest>(tile, shape, warp, stage);
  consumer.finish(tile);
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
