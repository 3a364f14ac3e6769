// The main loops of direct tiles. While one warpgroup promotes, the other has the tensor cores, and there is
// no time to spare: any other instruction on the SM lengthens the loop.
#pragma once

#include <numeric>

#include "cuda/sm90/mainloop/k_walk.cuh"

namespace ng::sm90 {

// The scales of a thread's two tokens in one K tile, for each run of weight rows that lies in one scale
// block.
template <int kN>
struct RunScales {
  static constexpr int kRun = std::gcd(kN, kScaleBlock);
  float2 of_run[kN / kRun];

  __device__ __forceinline__ float2 operator()(int row) const { return of_run[row / kRun]; }
};

// A thread's scales for a whole batch of K tiles, in registers; without kLoad, ones.
template <int kN, bool kLoad>
class BatchScales {
 public:
  __device__ __forceinline__ void load(Stage& stage, int own_m) {
    if constexpr (kLoad) {
      stage.wait_for_scales();
      const auto* first_token = reinterpret_cast<const float4*>(stage.scales());
#pragma unroll
      for (int r = 0; r < 2; ++r) tokens_[r] = first_token[own_m + 8 * r];
#pragma unroll
      for (int run = 0; run < kN / kRun; ++run) weights_[run] = first_token[-1 - run * kRun / kUnitRows];
      stage.leave_scales();
    }
  }

  __device__ __forceinline__ RunScales<kN> of(int k_tile) const {
    const auto pick = [&](const float4& four) {
      return !kLoad ? 1.0F : k_tile == 0 ? four.x : k_tile == 1 ? four.y : k_tile == 2 ? four.z : four.w;
    };
    RunScales<kN> scales;
#pragma unroll
    for (int run = 0; run < kN / kRun; ++run)
      scales.of_run[run] = {pick(weights_[run]) * pick(tokens_[0]), pick(weights_[run]) * pick(tokens_[1])};
    return scales;
  }

 private:
  static constexpr int kRun = RunScales<kN>::kRun;
  float4 tokens_[2], weights_[kN / kRun];
};

// Unrolled over a batch of scales. Registers hold the accumulators of up to 192 weight rows twice, so a
// larger tile takes two MMAs for each K tile.
template <bool kScaled = true, int kN, int kTileM, class AnyStage>
__device__ __forceinline__ void multiply_batches(DirectTile<kN, kTileM>& tile, const TileShape& shape,
                                                 int warp, AnyStage& stage) {
  constexpr int kMmaN = kN > 192 ? kN / 2 : kN, kLastN = kN - kMmaN;
  const int token = tile.own_m();
  BatchScales<kN, kScaled> batch;
  RunScales<kN> scales;
  float mma_accum[kMmaN / 2];
  leave_undefined(mma_accum);
  stage.wait_full();
  tile.start(mma_accum, 0, stage.address() / 16, warp);
  batch.load(stage, token);

  // From the start of one K tile's first MMA to that of the next's; or, in the last K tile, of its last.
  int left = shape.k_tiles;
  const auto step = [&](int k_tile) NG_INLINE {
    --left;
    scales = batch.of(k_tile);
    if (k_tile == kScaleBatch - 1 && left > 0) batch.load(stage, token);
    if constexpr (kLastN > 0) {
      ptx::wgmma_wait_group<0>(mma_accum);
      tile.promote(mma_accum, 0, scales);
      tile.start(mma_accum, kLastN, stage.address() / 16, warp, opaque_zero(left));
    }
    if (left == 0) return false;
    const Cursor done = stage;
    stage.advance();
    stage.wait_full();
    ptx::wgmma_wait_group<0>(mma_accum);
    stage.release(done);
    tile.promote(mma_accum, kLastN, scales);
    tile.start(mma_accum, 0, stage.address() / 16, warp, opaque_zero(left));
    return true;
  };
#pragma unroll 1
  while (step(0) && step(1) && step(2) && step(3)) {
  }
  ptx::wgmma_wait_group<0>(mma_accum);
  tile.promote(mma_accum, kLastN, scales);
}

// The accumulators stay in the tensor core for all of K, and one MMA is always in flight.
template <int kN, class AnyStage>
__device__ __forceinline__ void multiply_unpromoted(DirectTile<kN>& tile, const TileShape& shape, int warp,
                                                    AnyStage& stage) {
  leave_undefined(tile.accum);
  stage.wait_full();
  tile.start(tile.accum, 0, stage.address() / 16, warp);
#pragma unroll 1
  for (int left = shape.k_tiles - 1; left > 0; --left) {
    const Cursor previous = stage;
    stage.advance();
    stage.wait_full();
    tile.start(tile.accum, 0, stage.address() / 16, warp, 1);
    ptx::wgmma_wait_group<1>();
    stage.release(previous);
  }
  ptx::wgmma_wait_group<0>(tile.accum);
}

// The tokens after the first 128. With them, a group that is a little over need not load its weights twice.
using Overflow = SwapAbTile<kMaxTileM - kFullTileM, 2, kFullTileM>;

// The scales of a thread's two tokens, with one unit of weight rows.
__device__ __forceinline__ float2 own_scales(const KTileScales& scales, int unit, int own_m) {
  const float weights = scales.weights(unit);
  return {weights * scales.token(own_m), weights * scales.token(own_m + 8)};
}

// A group's last tile, for which memory is mostly the bound. There this short loop is faster than
// multiply_batches. With kOverflow it also fills `overflow`, and the high half may straddle two scale blocks,
// as up does when I is no multiple of 128.
template <bool kOverflow>
__device__ __forceinline__ void multiply_ragged(DirectTile<kMaxTileN>& tile, Overflow& overflow,
                                                const TileShape& shape, int warp, Stage& stage) {
  const int token = tile.own_m(), overflow_token = kOverflow ? overflow.own_m() : 0;
  float mma_accum[kHalfN / 2] = {};
  KWalk walk(shape, stage);
#pragma unroll 1
  do {
    KTileScales scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float overflow_accum[kStepM / 2];
      if constexpr (kOverflow) overflow.start(overflow_accum, half, walk.address(), warp);
      tile.start(mma_accum, half * kHalfN, walk.address(), warp, walk.in_place());
      if (half == 0) scales = walk.scales();
      if constexpr (kOverflow) {
        const TokenScales<kStepM> overflow_scales(scales, overflow_token);
        const float2 row_scales = scales.warp_rows(half, warp);
        ptx::wgmma_wait_group<1>(overflow_accum);
        overflow.promote(overflow_accum, half, row_scales, overflow_scales);
      }
      const float2 first = own_scales(scales, half * kHalfN / kUnitRows, token);
      const float2 last = kOverflow ? own_scales(scales, kMaxTileN / kUnitRows - 1, token) : first;
      if (half == 1) walk.look_ahead();
      ptx::wgmma_wait_group<0>(mma_accum);
      if (half == 1) walk.move_on();
      tile.promote(mma_accum, half * kHalfN, [&](int row) {
        return !kOverflow || half == 0 || row - kHalfN < shape.block_end ? first : last;
      });
    }
  } while (walk.more());
}

}  // namespace ng::sm90
