// One stage's MMAs. Ada's tensor cores keep too few bits to sum further than a K tile, so each K tile's
// accumulators are scaled and added to the tile's in FP32.
#pragma once

#include <type_traits>

#include "cuda/parts/mma.cuh"
#include "cuda/portable/stage.cuh"

namespace ng::portable {

// The neighbours along K that a lane loads at once, in the MMA's type: enough for two MMAs, unless those
// would have different scales.
template <class Traits>
using Piece = std::conditional_t<Traits::kGroupK == 32 && !kWeightOnly<Traits>, uint2, uint4>;

template <class Traits>
__device__ __forceinline__ Piece<Traits> read_piece(const Traits& reader, const uint8_t* stored,
                                                    uint32_t word) {
  if constexpr (kWeightOnly<Traits>) {
    return reader.read8(stored, word);
  } else if constexpr (sizeof(Piece<Traits>) == 16) {
    return reader.read16(stored);
  } else if constexpr (Traits::kRowBytes == kTileK) {
    return *reinterpret_cast<const uint2*>(stored);
  } else {
    return reader.decode8(*reinterpret_cast<const uint32_t*>(stored));
  }
}

// Takes kRows of the thread's four weight rows, from `first` on, through the part of the K tile that one set
// of weight scales covers.
template <int kRows, int kTileM, class Traits>
__device__ __forceinline__ void multiply_rows(Accumulators<kTileM>& accum, const Traits& reader,
                                              const uint8_t* stage, int rows, int first, int set) {
  constexpr StageOffsets kOffsets = offsets_of<Traits>();
  constexpr int kRowBytes = Traits::kRowBytes;
  constexpr int kTokenRowBytes = token_bytes_of(Traits::kMma), kPieceBytes = sizeof(Piece<Traits>);
  constexpr int kPieceK = kPieceBytes * kTileK / kTokenRowBytes;
  constexpr int kPieces = Traits::kGroupK / (4 * kPieceK);  // four lanes share a row
  const int thread = static_cast<int>(threadIdx.x), g = thread % 32 / 4, t = thread % 4;
  const int first_token = thread / 128 * 8;

  uint4 four_words{};
  if constexpr (kOffsets.token_scales > kOffsets.decoding_words)
    four_words = reinterpret_cast<const uint4*>(stage + kOffsets.decoding_words +
                                                set * kScaleSetBytes)[thread % 128 / 4];
  const uint32_t words[] = {four_words.x, four_words.y, four_words.z, four_words.w};

  Piece<Traits> weights[kPieces][kRows];
  const uint8_t* tokens[kPieces];
#pragma unroll
  for (int h = 0; h < kPieces; ++h) {
    const int piece = 4 * (set * kPieces + h) + t;
    const uint8_t* own =
        stage + kOffsets.weights +
        swizzled<kRowBytes>(thread % 128 / 32 * 32 + g, piece * (kPieceK * kRowBytes / kTileK));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      weights[h][i] = read_piece(reader, own + (first + i) * 8 * kRowBytes, words[first + i]);
    tokens[h] = stage + kOffsets.tokens + swizzled<kTokenRowBytes>(first_token + g, piece * kPieceBytes);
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
    for (int h = 0; h < kPieces; ++h) {
      auto b = *reinterpret_cast<const Piece<Traits>*>(tokens[h] + step * kStepM * kTokenRowBytes);
      if constexpr (kWeightOnly<Traits>) b = Traits::reorder(b);
#pragma unroll
      for (int pair = 0; pair < kRows / 2; ++pair)
        gpu::mma_pieces<Traits::kMma>(mma_accum[pair], weights[h][2 * pair], weights[h][2 * pair + 1], b);
    }
    const float2 two = kWeightOnly<Traits> ? float2{1.0F, 1.0F}
                                           : *reinterpret_cast<const float2*>(token_scales + step * kStepM);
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

// Beside the tallest tile's accumulators, only two rows of a whole K tile fit in registers.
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
