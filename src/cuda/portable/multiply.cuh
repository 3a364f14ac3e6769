// One stage's MMAs. Ada's tensor cores keep too few bits to sum further than a K tile, so each K tile's
// accumulators are scaled and added to the tile's in FP32.
#pragma once

#include "cuda/portable/stage.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {

// Takes kRows of the thread's four weight rows, from `first` on, through the part of the K tile that one set
// of weight scales covers.
template <int kRows, int kTileM, class Traits>
__device__ __forceinline__ void multiply_rows(Accumulators<kTileM>& accum, const Traits& reader,
                                              const uint8_t* stage, int rows, int first, int set) {
  constexpr StageOffsets kOffsets = offsets_of<Traits>();
  constexpr int kRowBytes = Traits::kRowBytes;
  constexpr int kHalves = 2 / Traits::kScalesInKTile;  // of the K tile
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
    for (int i = 0; i < kRows; ++i) weights[h][i] = reader.read16(own + (first + i) * 8 * kRowBytes);
    tokens[h] = stage + kOffsets.tokens + swizzled<kTokenBytes>(first_token + g, eighth * 16);
  }
  const float4 four = reinterpret_cast<const float4*>(stage + set * kScaleSetBytes)[thread % 128 / 4];
  const float row_scales[] = {four.x, four.y, four.z, four.w};
  const auto* token_scales =
      reinterpret_cast<const float*>(stage + kOffsets.token_scales) + first_token + 2 * t;

#pragma unroll
  for (int step = 0; step < kTileM / kStepM; ++step) {
    // The branch also keeps ptxas from starting more steps than the registers hold.
    if (kTileM >= kMaxGatedTileM && step > 0 && step * kRows % 4 == 0 && step * kStepM >= rows) break;
    float mma_accum[kRows / 2][4] = {};
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const uint4 b = *reinterpret_cast<const uint4*>(tokens[h] + step * kStepM * kTokenBytes);
#pragma unroll
      for (int pair = 0; pair < kRows / 2; ++pair) {
        const uint4 upper = weights[h][2 * pair], lower = weights[h][2 * pair + 1];
        ptx::mma_e4m3(mma_accum[pair], {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
        ptx::mma_e4m3(mma_accum[pair], {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
      }
    }
    const float2 two = *reinterpret_cast<const float2*>(token_scales + step * kStepM);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float& sum = accum.values[2 * step + e][first + i];
        sum = fmaf(mma_accum[i / 2][i % 2 * 2 + e], row_scales[first + i] * (e == 0 ? two.x : two.y), sum);
      }
    }
  }
}

// Hopper widens the operands to fp16, and beside the tallest tile's accumulators only two rows then fit in
// registers.
template <int kTileM, class Traits>
__device__ __forceinline__ void multiply(Accumulators<kTileM>& accum, const Traits& reader,
                                         const uint8_t* stage, int rows) {
  constexpr int kRows = kTileM == kMaxTileM && Traits::kScalesInKTile == 1 ? 2 : 4;
  asm volatile("" : "+r"(rows));  // so that no branch on it is dropped
#pragma unroll
  for (int set = 0; set < Traits::kScalesInKTile; ++set) {
#pragma unroll
    for (int first = 0; first < 4; first += kRows) {
      if (first > 0) __syncwarp();  // or the compiler would keep the tokens instead of loading them again
      multiply_rows<kRows>(accum, reader, stage, rows, first, set);
    }
  }
}

}  // namespace ng::portable
