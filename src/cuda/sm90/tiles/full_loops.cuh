// The main loops of full and short tiles. While one warpgroup promotes, the other has the tensor cores, and
// there is no time to spare: any other instruction on the SM lengthens the loop.
#pragma once

#include <numeric>

#include "cuda/sm90/tiles/full_tile.cuh"

namespace ng::sm90 {

// The scales of a thread's two tokens in one block of K, for each run of weight rows that lies in one scale
// block.
template <int kColumns>
struct RunScales {
  static constexpr int kRun = std::gcd(kColumns, kScaleBlock);
  float2 of_run[kColumns / kRun];

  __device__ __forceinline__ float2 operator()(int row) const { return of_run[row / kRun]; }
};

// A thread's scales for a whole batch of blocks, in registers; without kLoad, ones.
template <int kColumns, bool kLoad>
class BatchScales {
 public:
  __device__ __forceinline__ void load(Stage& stage, int own_token) {
    if constexpr (kLoad) {
      stage.wait_for_scales();
      const auto* first_token = reinterpret_cast<const float4*>(stage.scales());
#pragma unroll
      for (int r = 0; r < 2; ++r) tokens_[r] = first_token[own_token + 8 * r];
#pragma unroll
      for (int run = 0; run < kColumns / kRun; ++run)
        weights_[run] = first_token[-1 - run * kRun / kUnitRows];
      stage.leave_scales();
    }
  }

  __device__ __forceinline__ RunScales<kColumns> of(int block) const {
    const auto pick = [&](const float4& four) {
      return !kLoad ? 1.0F : block == 0 ? four.x : block == 1 ? four.y : block == 2 ? four.z : four.w;
    };
    RunScales<kColumns> scales;
#pragma unroll
    for (int run = 0; run < kColumns / kRun; ++run)
      scales.of_run[run] = {pick(weights_[run]) * pick(tokens_[0]), pick(weights_[run]) * pick(tokens_[1])};
    return scales;
  }

 private:
  static constexpr int kRun = RunScales<kColumns>::kRun;
  float4 tokens_[2], weights_[kColumns / kRun];
};

// Registers hold the sums of up to 192 weight rows twice, so a wider tile takes two products for each block.
template <bool kScaled = true, int kColumns, int kTokens, class AnyStage>
__device__ __forceinline__ void multiply_batches(FullTile<kColumns, kTokens>& tile, const TileShape& shape,
                                                 int warp, AnyStage& stage) {
  constexpr int kPart = kColumns > 192 ? kColumns / 2 : kColumns, kLastPart = kColumns - kPart;
  const int token = tile.own_token();
  BatchScales<kColumns, kScaled> batch;
  RunScales<kColumns> scales;
  float block_sums[kPart / 2];
  leave_undefined(block_sums);
  stage.wait_full();
  tile.start(block_sums, 0, stage.address() / 16, warp);
  batch.load(stage, token);

  // From the start of one block's first product to that of the next's; or, in the last block, of its last.
  int left = shape.k_blocks;
  const auto step = [&](int block) NG_INLINE {
    --left;
    scales = batch.of(block);
    if (block == kScaleBatch - 1 && left > 0) batch.load(stage, token);
    if constexpr (kLastPart > 0) {
      ptx::wgmma_wait_group<0>(block_sums);
      tile.promote(block_sums, 0, scales);
      tile.start(block_sums, kLastPart, stage.address() / 16, warp, opaque_zero(left));
    }
    if (left == 0) return false;
    const gpu::Cursor done = stage;
    stage.advance();
    stage.wait_full();
    ptx::wgmma_wait_group<0>(block_sums);
    stage.release(done);
    tile.promote(block_sums, kLastPart, scales);
    tile.start(block_sums, 0, stage.address() / 16, warp, opaque_zero(left));
    return true;
  };
#pragma unroll 1
  while (step(0) && step(1) && step(2) && step(3)) {
  }
  ptx::wgmma_wait_group<0>(block_sums);
  tile.promote(block_sums, kLastPart, scales);
}

// The sums stay in the tensor core for all of K, and one product is always in flight.
template <int kColumns, class AnyStage>
__device__ __forceinline__ void multiply_unpromoted(FullTile<kColumns>& tile, const TileShape& shape,
                                                    int warp, AnyStage& stage) {
  leave_undefined(tile.sums);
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
}

}  // namespace ng::sm90
