// The main loop for weights that have a scale for each row and group of K. They are decoded in registers, and
// only wgmma's A operand can come from there, so every tile is swap-AB. The decoded values are multiplied as
// they are, and each group's scale is applied when its accumulators are promoted.
#pragma once

#include "cuda/sm90/mainloop/k_walk.cuh"

namespace ng::sm90 {

// A step is as many MMAs as have room for their own accumulators: some groups of one half, or both halves.
// The shape of the steps changes no bit of the result.
template <class Traits, int kTokens, int kHalves>
struct GroupedSteps {
  static constexpr int kGroups = Traits::kScalesInKTile;
  static constexpr int kRegisters = kHalves == 2 ? 64 : 32;
  static constexpr int kMmas =
      std::bit_floor(std::clamp<unsigned>(2 * kRegisters / kTokens, 1, kGroups* kHalves));
  static constexpr int kCount = kGroups * kHalves / kMmas;

  static constexpr int half_of(int step, int mma) { return (step * kMmas + mma) / kGroups; }
  static constexpr int group_of(int step, int mma) { return (step * kMmas + mma) % kGroups; }
};

template <int kSize>
__device__ __forceinline__ void add_group(float (&accum)[kSize], const float (&mma_accum)[kSize],
                                          float2 row_scales, bool first) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const float scale = i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
    accum[i] = first ? mma_accum[i] * scale : fmaf(mma_accum[i], scale, accum[i]);
  }
  pin<kSize>(accum);
}

// With token scales, a K tile's four groups are added up first, so that those are applied once.
template <class Traits, int kTokens, bool kTokenScales, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_grouped(SwapAbTile<kTileM, kHalves>& tile, const TileShape& shape,
                                                 int warp, Stage& stage) {
  using Steps = GroupedSteps<Traits, kTokens, kHalves>;
  constexpr int kMmas = Steps::kMmas, kGroups = Steps::kGroups, kHalfBytes = kHalfN * Traits::kRowBytes;
  constexpr int kChunks = chunks_for(kTokens), kChunkTokens = kTokens / kChunks;
  // Whether there are registers for the token scales while an MMA runs.
  constexpr bool kRoomy = kTokens <= (kHalves == 2 ? kSmallTileM : 2 * kStepM);
  const FragmentReader<Traits> reader;
  const int token = tile.own_m();
  Fragment<Traits::kGroupK> weights[kMmas];
  float2 own_scales[kHalves];  // of the thread's two rows; its quad has four neighbours along K
  BatchWalk walk(shape, stage);
#pragma unroll 1
  do {
    walk.start_batch();
#pragma unroll
    for (int half = 0; kGroups == 1 && half < kHalves; ++half)
      own_scales[half] = shape.row_scales.load<Traits>(half, walk.scales());
#pragma unroll 1
    do {
      const KTileScales scales = walk.scales();
      const uint32_t tokens = ptx::shared_address(walk.memory()) / 16 + kHalves * kHalfBytes / 16;
      float k_tile_accum[kTokens / 2];
#pragma unroll
      for (int turn = 0; turn < Steps::kCount * kChunks; ++turn) {
        const int step = turn / kChunks, chunk = turn % kChunks;
        const bool last = turn + 1 == Steps::kCount * kChunks;
#pragma unroll
        for (int i = 0; chunk == 0 && i < kMmas; ++i) {
          const int half = Steps::half_of(step, i), group = Steps::group_of(step, i);
          if (kGroups > 1 && group == 0) own_scales[half] = shape.row_scales.load<Traits>(half, scales);
          reader.read(weights[i], walk.memory() + half * kHalfBytes + warp * 16 * Traits::kRowBytes, group);
        }
        float mma_accum[kMmas][kChunkTokens / 2];
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kMmas; ++i) {
          const int offset = chunk * kChunkTokens * kTokenBytes + Steps::group_of(step, i) * Traits::kGroupK;
          issue_mma(mma_accum[i], weights[i], tokens + offset / 16);
        }
        ptx::wgmma_commit_group();

        float2 row_scales[kMmas];
#pragma unroll
        for (int i = 0; i < kMmas; ++i)
          row_scales[i] = from_quad_lane(own_scales[Steps::half_of(step, i)],
                                         kGroups > 1 ? Steps::group_of(step, i) : scales.k_tile);
        TokenScales<kChunkTokens, kTokenScales> token_scales;
        if (kRoomy) token_scales = {scales, token};
        if (last) walk.wait_for_next();
#pragma unroll
        for (int i = 0; i < kMmas; ++i) ptx::wgmma_wait_group<0>(mma_accum[i]);
        if (last) walk.move_on();

        if (!kRoomy) token_scales = {scales, token + chunk * kChunkTokens};
#pragma unroll
        for (int i = 0; i < kMmas; ++i) {
          const int half = Steps::half_of(step, i), group = Steps::group_of(step, i);
          if constexpr (kTokenScales && kGroups > 2) {
            add_group(k_tile_accum, mma_accum[i], row_scales[i], group == 0);
            if (group + 1 == kGroups) tile.promote(k_tile_accum, half, {1.0F, 1.0F}, token_scales);
          } else {
            tile.promote(mma_accum[i], half, row_scales[i], token_scales, chunk);
          }
        }
      }
    } while (walk.more_in_batch());
  } while (walk.more());
  if (!kTokenScales) apply_constant_token_scales(tile, shape, walk.scales().batch);
}

}  // namespace ng::sm90
