// A warpgroup's product over one block of K. The tensor core keeps too few bits to sum further than that, so
// callers promote each block's sums: they scale them and add them to a tile in FP32.
#pragma once

#include "core/arithmetic.hpp"
#include "cuda/parts/int4.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ng::sm90 {

inline constexpr int kStep = 32;  // of K, in one instruction

// 64 rows at `a` times 2 x kSums rows at `b`. Both are shared addresses in sixteenths.
template <int kSums>
__device__ __forceinline__ void start_product(float (&block_sums)[kSums], uint32_t a, uint32_t b,
                                              int accumulate = 0) {
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kScaleBlock; k += kStep) {
    ptx::wgmma_e4m3(block_sums, ptx::wgmma_descriptor(a + k / 16), ptx::wgmma_descriptor(b + k / 16),
                    k == 0 ? accumulate : 1);
  }
  ptx::wgmma_commit_group();
}

// A warp's sixteen rows of wgmma's M operand over one group of K, in registers.
template <int kGroup>
struct HeldRows {
  uint32_t steps[kGroup / kStep][4];
};

// Reads such rows from int4 in shared memory, where they lie in the 64-byte swizzle.
struct Int4Reader {
  static constexpr int kRowBytes = kScaleBlock / 2;
  gpu::Int4Converter convert;
  int offset;  // of the thread's first nibbles

  __device__ __forceinline__ Int4Reader() {
    const int lane = gpu::lane_index();
    offset = lane / 4 * kRowBytes + lane / 8 * 16 + lane % 4 * 2;
  }

  template <int kGroup>
  __device__ __forceinline__ void read(HeldRows<kGroup>& rows, const uint8_t* first_row,
                                       int group = 0) const {
#pragma unroll
    for (int step = 0; step < kGroup / kStep; ++step) {
      const uint8_t* nibbles = first_row + (offset ^ (group * kGroup / kStep + step) * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows.steps[step][i] =
            convert(*reinterpret_cast<const uint16_t*>(nibbles + i % 2 * 8 * kRowBytes + i / 2 * 8));
    }
    // Or the compiler would put the conversion off until the product needs it.
#pragma unroll
    for (auto& step : rows.steps)
      asm volatile("" : "+r"(step[0]), "+r"(step[1]), "+r"(step[2]), "+r"(step[3]));
  }
};

template <int kSums, int kGroup>
__device__ __forceinline__ void start_product(float (&block_sums)[kSums], const HeldRows<kGroup>& a,
                                              uint32_t b, int accumulate = 0) {
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kGroup; k += kStep) {
    ptx::wgmma_e4m3(block_sums, a.steps[k / kStep], ptx::wgmma_descriptor(b + k / 16),
                    k == 0 ? accumulate : 1);
  }
  ptx::wgmma_commit_group();
}

// For sums that a product is about to overwrite: it names them as inputs too, and zeroing them takes time.
template <int kSums>
__device__ __forceinline__ void leave_undefined(float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) asm volatile("" : "=f"(sums[i]));
}

// Stops the compiler from sinking a promotion below the next product, which would then need more registers.
//
// A promotion runs at half speed if a sum and its block's sum are both in even, or both in odd, registers.
// The compiler avoids that, unless an epilogue stores neighbouring sums as one vector.
template <int kSums>
__device__ __forceinline__ void pin(float* sums) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) asm volatile("" : "+f"(sums[i]));
}

}  // namespace ng::sm90
