// One stage's product. Ada's tensor cores keep too few bits to sum further than a block of K, so each block's
// sums are scaled and added to the tile's in FP32.
#pragma once

#include "cuda/portable/stage.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {

template <int kWidth, class Weights>
__device__ __forceinline__ void multiply(Sums<kWidth>& sums, const Weights& reader, const uint8_t* stage,
                                         int rows) {
  constexpr StageOffsets kOffsets = offsets_of<Weights>();
  constexpr int kRowBytes = Weights::kRowBytes;
  const unsigned thread = gpu::thread_index();
  const int g = static_cast<int>(thread % 32 / 4), t = static_cast<int>(thread % 4);
  const int first_row = static_cast<int>(thread % 128 / 32 * 32) + g;
  const auto* token_scales = reinterpret_cast<const float*>(stage + kOffsets.token_scales) + own_token();

#pragma unroll
  for (int set = 0; set < Weights::kScaleSets; ++set) {
    constexpr int kHalves = 2 / Weights::kScaleSets;  // of a block, that share weight scales
    uint4 weights[kHalves][4];
    const uint8_t* tokens[kHalves];
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const int eighth = 4 * (set + h) + t;
      const uint8_t* first =
          stage + kOffsets.weights + swizzled<kRowBytes>(first_row, eighth * kRowBytes / 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[h][i] = reader.read(first + i * 8 * kRowBytes);
      tokens[h] = stage + kOffsets.tokens + swizzled<kScaleBlock>(warp_token() + g, eighth * 16);
    }
    const float4 four = *reinterpret_cast<const float4*>(stage + kOffsets.weight_scales +
                                                         set * kScaleSetBytes + own_row() * 4);
    const float row_scales[] = {four.x, four.y, four.z, four.w};

#pragma unroll
    for (int step = 0; step < kWidth / kRowStep; ++step) {
      // The branch also keeps ptxas from starting more steps than the registers hold.
      if (kWidth == kMaxWidth && step > 0 && step * kRowStep >= rows) break;
      float block_sums[2][4] = {};
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        const uint4 b = *reinterpret_cast<const uint4*>(tokens[h] + step * kRowStep * kScaleBlock);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const uint4 upper = weights[h][2 * pair], lower = weights[h][2 * pair + 1];
          ptx::mma_e4m3(block_sums[pair], {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
          ptx::mma_e4m3(block_sums[pair], {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
        }
      }
      const float2 two = *reinterpret_cast<const float2*>(token_scales + step * kRowStep);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums.values[2 * step + e][i];
          sum = fmaf(block_sums[i / 2][i % 2 * 2 + e], row_scales[i] * (e == 0 ? two.x : two.y), sum);
        }
      }
    }
  }
}

}  // namespace ng::portable
