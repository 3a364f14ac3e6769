// One stage's product. Ada's tensor cores keep too few bits to sum further than a block of K, so each block's
// sums are scaled and added to the tile's in FP32.
#pragma once

#include "cuda/portable/stage.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {

// Takes kRows of the thread's four weight rows, from `first` on, through the part of the block that one set
// of weight scales covers.
template <int kRows, int kWidth, class Weights>
__device__ __forceinline__ void multiply_rows(Sums<kWidth>& sums, const Weights& reader, const uint8_t* stage,
                                              int rows, int first, int set) {
  constexpr StageOffsets kOffsets = offsets_of<Weights>();
  constexpr int kRowBytes = Weights::kRowBytes;
  constexpr int kHalves = 2 / Weights::kScaleSets;  // of the block
  const int thread = static_cast<int>(threadIdx.x), g = thread % 32 / 4, t = thread % 4;
  const int first_token = thread / 128 * 8;

  uint4 weights[kHalves][kRows];
  const uint8_t* tokens[kHalves];
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    const int eighth = 4 * (set + h) + t;
    const uint8_t* own =
        stage + kOffsets.weights + swizzled<kRowBytes>(thread % 128 / 32 * 32 + g, eighth * kRowBytes / 8);
#pragma unroll
    for (int i = 0; i < kRows; ++i) weights[h][i] = reader.read(own + (first + i) * 8 * kRowBytes);
    tokens[h] = stage + kOffsets.tokens + swizzled<kScaleBlock>(first_token + g, eighth * 16);
  }
  const float4 four = reinterpret_cast<const float4*>(stage + set * kScaleSetBytes)[thread % 128 / 4];
  const float row_scales[] = {four.x, four.y, four.z, four.w};
  const auto* token_scales =
      reinterpret_cast<const float*>(stage + kOffsets.token_scales) + first_token + 2 * t;

#pragma unroll
  for (int step = 0; step < kWidth / kRowStep; ++step) {
    // The branch also keeps ptxas from starting more steps than the registers hold.
    if (kWidth >= kMaxGatedWidth && step > 0 && step * kRows % 4 == 0 && step * kRowStep >= rows) break;
    float block_sums[kRows / 2][4] = {};
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const uint4 b = *reinterpret_cast<const uint4*>(tokens[h] + step * kRowStep * kScaleBlock);
#pragma unroll
      for (int pair = 0; pair < kRows / 2; ++pair) {
        const uint4 upper = weights[h][2 * pair], lower = weights[h][2 * pair + 1];
        ptx::mma_e4m3(block_sums[pair], {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
        ptx::mma_e4m3(block_sums[pair], {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
      }
    }
    const float2 two = *reinterpret_cast<const float2*>(token_scales + step * kRowStep);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float& sum = sums.values[2 * step + e][first + i];
        sum = fmaf(block_sums[i / 2][i % 2 * 2 + e], row_scales[first + i] * (e == 0 ? two.x : two.y), sum);
      }
    }
  }
}

// Hopper widens the operands to fp16, and beside the widest tile's sums only two rows then fit in registers.
template <int kWidth, class Weights>
__device__ __forceinline__ void multiply(Sums<kWidth>& sums, const Weights& reader, const uint8_t* stage,
                                         int rows) {
  constexpr int kRows = kWidth == kMaxWidth && Weights::kScaleSets == 1 ? 2 : 4;
  asm volatile("" : "+r"(rows));  // so that no branch on it is dropped
#pragma unroll
  for (int set = 0; set < Weights::kScaleSets; ++set) {
#pragma unroll
    for (int first = 0; first < 4; first += kRows) {
      if (first > 0) __syncwarp();  // or the compiler would keep the tokens instead of loading them again
      multiply_rows<kRows>(sums, reader, stage, rows, first, set);
    }
  }
}

}  // namespace ng::portable
