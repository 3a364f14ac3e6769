// The main loop for MXFP4. A group's scale is a power of two, and goes into the table that decodes its
// weights, which is exact. Thread t of a quad decodes all of group t with one table, so the tokens must be in
// fragment order (parts/fragment_order.cuh). Each row sums in a unit of its own, and promotion needs no
// weight scale.
#pragma once

#include "cuda/sm90/mainloop/windows.cuh"

namespace ng::sm90 {

// A step is one half of the tile, or both if the registers hold their accumulators twice. Without
// kPromotes, the sums stay in the tensor core.
template <int kTokens, bool kTokenScales, bool kPromotes, int kTileM, int kHalves>
__device__ __forceinline__ void multiply_folded(SwapAbTile<kTileM, kHalves>& tile, const TileShape& shape,
                                                int warp, Stage& stage) {
  constexpr int kSize = kTokens / 2, kAtOnce = kTokens <= kSmallTileM || !kPromotes ? kHalves : 1;
  constexpr int kChunks = chunks_for(kTokens), kChunkTokens = kTokens / kChunks;
  // Whether there are registers for the token scales while an MMA runs.
  constexpr bool kRoomy = kTokens <= (kHalves == 2 ? 6 : 2) * kStepM;
  const int own_offset = OwnGroups::offset(warp);
  const int token = tile.own_m();
  BatchWalk walk(shape, stage);
  walk.start_batch();
  Windows windows[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) windows[half].open(shape.row_scales, half, walk.scales());

#pragma unroll 1
  while (true) {
    const KTileScales scales = walk.scales();
    const uint8_t* memory = walk.memory();
#pragma unroll
    for (int first = 0; first < kHalves; first += kAtOnce) {
      OwnGroups groups[kAtOnce];
      bool fit = true;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        groups[i].load(memory + own_offset, shape.row_scales, first + i, scales, windows[first + i]);
        fit &= groups[i].fit();
      }
      if (__builtin_expect(!__all_sync(gpu::kWholeWarp, fit), false)) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          refit<kSize, kTokenScales>(tile, first + i, groups[i], windows[first + i], shape, scales, memory);
      }

      Fragment<kTileK> weights[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) groups[i].decode(weights[i]);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool last = first + kAtOnce == kHalves && chunk + 1 == kChunks;
        const uint32_t tokens = ptx::shared_address(memory) / 16 +
                                (kHalves * OwnGroups::kHalfBytes + chunk * kChunkTokens * kTokenBytes) / 16;
        using Accum = float[kChunkTokens / 2];
        Accum own_accum[kAtOnce];
        const auto mma_accum = [&](int i) -> Accum& {
          return kPromotes ? own_accum[i] : reinterpret_cast<Accum*>(tile.accum + i * tile.kHalfSize)[chunk];
        };
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) issue_mma(mma_accum(i), weights[i], tokens, kPromotes ? 0 : 1);
        ptx::wgmma_commit_group();

        TokenScales<kChunkTokens, kTokenScales> token_scales;
        if (kRoomy) token_scales = {scales, token + chunk * kChunkTokens};
        if (last) walk.wait_for_next();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) ptx::wgmma_wait_group<0>(mma_accum(i));
        if (last) walk.move_on();
        if (!kRoomy) token_scales = {scales, token + chunk * kChunkTokens};
#pragma unroll
        for (int i = 0; kPromotes && i < kAtOnce; ++i)
          tile.promote(own_accum[i], first + i, {1.0F, 1.0F}, token_scales, chunk);
      }
    }
    if (__builtin_expect(walk.more_in_batch(), true)) continue;
    if (!walk.more()) break;
    walk.start_batch();
  }

  if (!kTokenScales) apply_constant_token_scales(tile, shape, walk.scales().batch);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) tile.template scale_rows<kSize>(half, windows[half].units());
}

}  // namespace ng::sm90
