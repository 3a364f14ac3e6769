// How operands lie in a stage. A sum does not depend on the order of its terms, so a lane takes sixteen
// neighbours along K from each half of a block, in one load, and both operands feed them in the same order.
#pragma once

#include "cuda/parts/int4.cuh"
#include "cuda/portable/tile.cuh"

namespace ng::portable {

// Rows of kRowBytes, whose halves are swapped in some rows so that a warp's loads meet no bank twice.
template <int kRowBytes>
__device__ __forceinline__ int swizzled(int row, int byte) {
  return row * kRowBytes + (byte ^ ((row * kRowBytes & 128) != 0 ? kRowBytes / 2 : 0));
}

// A thread's four weight rows are neighbours in the output, but lie eight apart in a stage.
__device__ __forceinline__ int tile_row_of(int stage_row) {
  return (stage_row & ~31) + 4 * (stage_row & 7) + (stage_row >> 3 & 3);
}

struct Fp8Weights {
  static constexpr int kRowBytes = kScaleBlock;
  static constexpr int kScaleSets = 1;

  __device__ __forceinline__ uint4 read(const uint8_t* sixteen) const {
    return *reinterpret_cast<const uint4*>(sixteen);
  }
};

template <int kGroup>
struct Int4Weights {
  static constexpr int kRowBytes = kScaleBlock / 2;
  static constexpr int kScaleSets = kScaleBlock / kGroup;
  gpu::Int4Converter convert;

  __device__ __forceinline__ uint4 read(const uint8_t* sixteen) const {
    const uint2 nibbles = *reinterpret_cast<const uint2*>(sixteen);
    return {convert(nibbles.x), convert(nibbles.x >> 16), convert(nibbles.y), convert(nibbles.y >> 16)};
  }
};

template <class Weights>
__device__ __forceinline__ constexpr StageOffsets offsets_of() {
  return {Weights::kRowBytes, Weights::kScaleSets};
}

}  // namespace ng::portable
