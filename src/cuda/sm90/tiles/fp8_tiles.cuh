// The main loops for e4m3 weights, and the families of tiles that kernels are made from. A family's run()
// picks a tile for the row count, multiplies, and calls finish(tile), twice if the rows took two.
#pragma once

#include <numeric>

#include "cuda/sm90/tiles/full_tile.cuh"
#include "cuda/sm90/tiles/narrow_tile.cuh"

namespace ng::sm90 {

// Weights by tokens, for a narrow tile. `stage` is a shared address in sixteenths.
template <int kHalves, int kFirst, int kSums>
__device__ __forceinline__ void start_narrow(float (&block_sums)[kSums], int half, uint32_t stage, int warp) {
  start_product(block_sums, stage + (half * kScaleBlock + warp / 4 * 64) * kScaleBlock / 16,
                stage + (kHalves * kScaleBlock + kFirst) * kScaleBlock / 16);
}

// One half, whose rows may each have their own scales.
template <bool kScaled, int kWidth>
__device__ __forceinline__ void multiply_slim(NarrowTile<kWidth, 1>& tile, const TileShape& shape, int warp,
                                              Stage& stage) {
  const int token = tile.own_token();
  const int units[] = {tile.own_row() >> stage.layout.unit_shift,
                       (tile.own_row() + 8) >> stage.layout.unit_shift};
  BlockWalk<true, Stage> walk(shape, stage);
#pragma unroll 1
  do {
    float block_sums[kWidth / 2];
    start_narrow<1, 0>(block_sums, 0, walk.address(), warp);
    const BlockScales scales = walk.scales();
    const TokenScales<kWidth, kScaled> token_scales(scales, token);
    const float2 row_scales =
        kScaled ? float2{scales.weights(units[0]), scales.weights(units[1])} : float2{1.0F, 1.0F};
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
  BlockWalk<true, Stage> walk(shape, stage);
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

// A thread's scales for kRows weight rows of a full tile. Each kRun of them lie in one scale block.
template <int kRows, int kRun>
struct RunScales {
  float values[kRows / kRun][2];

  __device__ __forceinline__ RunScales(const BlockScales& scales, int first_row, int own_token) {
#pragma unroll
    for (int run = 0; run < kRows / kRun; ++run) {
      for (int r = 0; r < 2; ++r)
        values[run][r] =
            scales.weights((first_row + run * kRun) / kUnitRows) * scales.token(own_token + 8 * r);
    }
  }

  __device__ __forceinline__ float operator()(int row, int r) const { return values[row / kRun][r]; }
};

// While one warpgroup promotes, the other has the tensor cores. Registers hold the sums of up to 192 weight
// rows twice, so a wider tile takes two products.
template <bool kScaled = true, int kColumns, class AnyStage>
__device__ __forceinline__ void multiply(FullTile<kColumns>& tile, const TileShape& shape, int warp,
                                         AnyStage& stage) {
  constexpr int kPart = kColumns > 192 ? kColumns / 2 : kColumns;
  const int token = tile.own_token();
  float block_sums[kPart / 2] = {};
  BlockWalk<false, AnyStage> walk(shape, stage);
#pragma unroll 1
  do {
    BlockScales scales;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPart) {
      const bool last = first + kPart == kColumns;
      tile.start(block_sums, first, walk.address(), warp, kPart < kColumns ? walk.in_place() : 0);
      if (first == 0) scales = walk.scales();
      const RunScales<kPart, std::gcd(kPart, kScaleBlock)> own_scales(scales, first, token);
      if (last) walk.look_ahead();
      ptx::wgmma_wait_group<0>(block_sums);
      if (last) walk.move_on();
      tile.promote(block_sums, first, [&](int row, int r) { return kScaled ? own_scales(row, r) : 1.0F; });
    }
  } while (walk.more());
}

// The sums stay in the tensor core for all of K, and one product is always in flight.
template <int kColumns, class AnyStage>
__device__ __forceinline__ void multiply_unpromoted(FullTile<kColumns>& tile, const TileShape& shape,
                                                    int warp, AnyStage& stage) {
  stage.wait_full();
  tile.start(tile.sums, 0, stage.address() / 16, warp);
#pragma unroll 1
  for (int left = shape.k_blocks - 1; left > 0; --left) {
    const gpu::Cursor previous = stage;
    stage.advance();
    stage.wait_full();
    tile.start(tile.sums, 0, stage.address() / 16, warp, 1);
    ptx::wgmma_wait_group<1>();
    stage.release(previous);
  }
  ptx::wgmma_wait_group<0>(tile.sums);
  stage.release();
  stage.advance();
}

// The tokens after the first 128. With them, a group that is a little over need not load its weights twice.
using Overflow = NarrowTile<kMaxWidth - kFullRows, 2, kFullRows>;

// A full tile with overflow, and with a high half that may straddle two scale blocks, as up does when I is no
// multiple of 128.
__device__ __forceinline__ void multiply(FullTile<kTileColumns>& tile, Overflow& overflow,
                                         const TileShape& shape, int warp, Stage& stage) {
  const int token = tile.own_token(), overflow_token = overflow.own_token();
  BlockWalk<true, Stage> walk(shape, stage);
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
      const RunScales<kUnitRows, kUnitRows> first(scales, half * kScaleBlock, token);
      const RunScales<kUnitRows, kUnitRows> last(scales, kTileColumns - kUnitRows, token);
      if (half == 1) walk.look_ahead();
      ptx::wgmma_wait_group<0>(block_sums);
      if (half == 1) walk.move_on();
      tile.promote(block_sums, half * kScaleBlock, [&](int row, int r) {
        return half == 0 || row < shape.block_end ? first(0, r) : last(0, r);
      });
    }
  } while (walk.more());
}

template <int kWeightRows>
struct Fp8Family {
  static constexpr int kColumns = kWeightRows;
  static constexpr int kRowBytes = kScaleBlock;
  static constexpr int kGroup = kScaleBlock;
  static constexpr bool kReadsScales = true;
};

// 128 weight rows by up to 64 tokens.
struct Fp8SlimTiles : Fp8Family<kScaleBlock> {
  template <int kWidth = kRowStep, class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, Stage& stage, Finish finish) {
    if constexpr (kWidth < kNarrowWidth) {
      if (shape.rows > kWidth) return run<2 * kWidth>(shape, warp, stage, finish);
    }
    NarrowTile<kWidth, 1> tile;
    if (kWidth == kNarrowWidth && stage.layout.batch_bytes == 0) {
      multiply_slim<false>(tile, shape, warp, stage);  // every scale is 1
    } else {
      multiply_slim<true>(tile, shape, warp, stage);
    }
    finish(tile);
  }
};

// Always 128 tokens.
template <int kWeightRows, bool kPromotes>
struct Fp8FullTiles : Fp8Family<kWeightRows> {
  static constexpr bool kReadsScales = kPromotes;

  template <class AnyStage, class Finish>
  __device__ __forceinline__ static void run(const TileShape& shape, int warp, AnyStage& stage,
                                             Finish finish) {
    FullTile<kWeightRows> tile;
    if constexpr (!kPromotes) {
      multiply_unpromoted(tile, shape, warp, stage);
    } else if (stage.layout.batch_bytes == 0) {
      multiply<false>(tile, shape, warp, stage);  // every scale is 1
    } else {
      multiply(tile, shape, warp, stage);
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
      if (shape.rows <= kFullRows && shape.block_end == kScaleBlock) {
        multiply(tile, shape, warp, stage);
      } else {
        Overflow overflow;
        multiply(tile, overflow, shape, warp, stage);
        finish(overflow);
      }
      finish(tile);
    }
  }
};

}  // namespace ng::sm90
