// The block-scaled product of 256 weight rows and 65 to 128 tokens, with tokens as wgmma's M operand. A
// thread then needs two token scales for each block of K instead of 32, which spares shared memory. While one
// warpgroup promotes, the other has the tensor cores.
#pragma once

#include "cuda/sm90/narrow_tile.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4,
// sums[half][4j + 2r + e] is token 16 warp + g + 8r and weight row 8j + 2t + e.
struct FullTile {
  static constexpr int kSums = kScaleBlock / 2;
  float sums[2][kSums] = {};

  __device__ __forceinline__ static int own_token() {
    return static_cast<int>(gpu::thread_index() / 32 * 16) + lane_index() / 4;
  }

  // `stage` is a shared address in sixteenths.
  __device__ __forceinline__ static void start(float (&block_sums)[kSums], int half, uint32_t stage,
                                               int warp) {
    start_product(block_sums, stage + (kWeightBytes + warp / 4 * 64 * kScaleBlock) / 16,
                  stage + half * kWeightBytes / 2 / 16);
  }

  // scale_of(weight row, r) is the scale of a sum.
  template <class ScaleOf>
  __device__ __forceinline__ void promote(const float (&block_sums)[kSums], int half, ScaleOf scale_of) {
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      sums[half][i] = fmaf(block_sums[i], scale_of(i / 8 * 16, i / 2 % 2), sums[half][i]);
    pin(sums[half]);
  }
};

// The tokens after the first 128. With them, an expert that is a little over need not load its weights twice.
using Overflow = NarrowTile<kMaxWidth - kFullRows, kFullRows>;

__device__ __forceinline__ void multiply(const MoeParams& params, FullTile& tile, const TileShape& shape,
                                         int warp, Cursor& stage) {
  auto& ring = control().stage_ring;
  const int position = scale_position(FullTile::own_token());
#pragma unroll 1
  for (int left = shape.k_blocks; left > 0; --left) {
    const uint8_t* memory = stage_at(params, stage.slot);
    ring.wait_full(stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float block_sums[FullTile::kSums];
      FullTile::start(block_sums, half, ptx::shared_address(memory) / 16, warp);
      const float* scales = scale_row(params, memory, half) + position;
      const float scale[] = {scales[0], scales[scale_position(8)]};
      ptx::wgmma_wait_group<0>(block_sums);
      if (half == 1) ring.release(stage);
      tile.promote(block_sums, half, [&](int, int r) { return scale[r]; });
    }
    stage.advance(params.stages);
  }
}

// The general form: with overflow, and with an up half that may straddle two scale blocks.
// The caller releases the last stage.
__device__ __forceinline__ void multiply(const MoeParams& params, FullTile& tile, Overflow& overflow,
                                         const TileShape& shape, int warp, Cursor& stage) {
  const int position = scale_position(FullTile::own_token());
  for_each_block(params, shape, stage, [&](const uint8_t* memory, uint32_t address) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float overflow_sums[kRowStep / 2], block_sums[FullTile::kSums];
      Overflow::start(overflow_sums, half, address, warp);
      FullTile::start(block_sums, half, address, warp);
      overflow.promote<1>(overflow_sums, half,
                          scale_row(params, memory, half == 0 ? 0 : shape.high_scale_row(16 * warp)));
      const float* scales = scale_row(params, memory, half) + position;
      const float* next_scales = scale_row(params, memory, 2 * half) + position;
      const float scale[] = {scales[0], scales[scale_position(8)]};
      const float next_scale[] = {next_scales[0], next_scales[scale_position(8)]};
      ptx::wgmma_wait_group<0>(block_sums);
      tile.promote(block_sums, half, [&](int row, int r) {
        return half == 0 || row < shape.block_end ? scale[r] : next_scale[r];
      });
    }
  });
}

}  // namespace ng::sm90
