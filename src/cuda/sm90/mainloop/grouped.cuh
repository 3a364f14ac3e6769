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
  static constexpr int kGroupsAtOnce = least(kMmas, kGroups), kHalvesAtOnce = kMmas / kGroupsAtOnce;
  static constexpr int kCount = kGroups * kHalves / kMmas;

  static constexpr int half_of(int step, int mma) { return (step * kMmas + mma) / kGroups; }
  static constexpr int group_of(int step, int mma) { return (step * kMmas + mma) % kGroups; }
};

// With token scales, a K tile's four groups are added up first, so that those are applied once.
template <class Traits, int kTokens, bool kTokenScales, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_grouped(SwapAbTile<kTileM, kHalves>& tile, const TileShape& shape,
                                                 int warp, Stage& stage) {
  using Steps = GroupedSteps<Traits, kTokens, kHalves>;
  constexpr int kMmas = Steps::kMmas, kGroups = Steps::kGroups, kSize = kTokens / 2;
  constexpr int kHalfBytes = kHalfN * Traits::kRowBytes;
  // Whether there are registers for the token scales while an MMA runs, or beside new weights.
  constexpr bool kRoomy = !kTokenScales || kTokens <= (kHalves == 2 ? kSmallTileM : 2 * kStepM);
  const FragmentReader<Traits> reader;
  Fragment<Traits::kGroupK> weights[kMmas];
  const auto decode = [&](int step) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i)
      reader.read(weights[i],
                  stage.memory() + Steps::half_of(step, i) * kHalfBytes + warp * 16 * Traits::kRowBytes,
                  Steps::group_of(step, i));
  };

  KWalk walk(shape, stage);
  KTileScales scales;
  float mma_accum[kMmas][kSize] = {};
  decode(0);
#pragma unroll 1
  do {
    float2 own_scales[kHalves];  // of the thread's two rows, for the group that its place in the quad names
    float k_tile_sums[kSize];
#pragma unroll
    for (int step = 0; step < Steps::kCount; ++step) {
      const bool last = step + 1 == Steps::kCount;
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        const uint32_t tokens =
            walk.address() + (kHalves * kHalfBytes + Steps::group_of(step, i) * Traits::kGroupK) / 16;
        issue_mma(mma_accum[i], weights[i], tokens, Steps::kCount > 1 ? walk.in_place() : 0);
      }
      ptx::wgmma_commit_group();

      if (step == 0) scales = walk.scales();
      if (Steps::group_of(step, 0) == 0)
        shape.row_scales.load<Traits, Steps::kHalvesAtOnce>(own_scales, Steps::half_of(step, 0), scales);
      float2 row_scales[kMmas];
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        row_scales[i] = own_scales[Steps::half_of(step, i)];
        if (kGroups > 1) row_scales[i] = from_quad_lane(row_scales[i], Steps::group_of(step, i));
      }
      TokenScales<kTokens, kTokenScales> token_scales;
      if (kRoomy) token_scales = {scales, tile.own_m()};
      if (last) walk.look_ahead();
#pragma unroll
      for (int i = 0; i < kMmas; ++i) ptx::wgmma_wait_group<0>(mma_accum[i]);
      if (last) walk.move_on();

      // Decoding and promoting use different pipes of the SM, and the compiler interleaves them.
      const bool decodes = !last || walk.more();
      if (kRoomy && decodes) decode((step + 1) % Steps::kCount);
      if (!kRoomy) token_scales = {scales, tile.own_m()};
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        const int half = Steps::half_of(step, i), group = Steps::group_of(step, i);
        if constexpr (kTokenScales && kGroups > 2) {
#pragma unroll
          for (int j = 0; j < kSize; ++j) {
            const float scale = j / 2 % 2 == 0 ? row_scales[i].x : row_scales[i].y;
            k_tile_sums[j] =
                group == 0 ? mma_accum[i][j] * scale : fmaf(mma_accum[i][j], scale, k_tile_sums[j]);
          }
          pin<kSize>(k_tile_sums);
          if (group + 1 == kGroups) tile.promote(k_tile_sums, half, {1.0F, 1.0F}, token_scales);
        } else {
          tile.promote(mma_accum[i], half, row_scales[i], token_scales);
        }
      }
      if (!kRoomy && decodes) decode((step + 1) % Steps::kCount);
    }
  } while (walk.more());
  if (!kTokenScales) apply_constant_token_scales(tile, shape, scales);
}

}  // namespace ng::sm90
