// A warpgroup's product over one block of K. The tensor core keeps too few bits to sum further than that, so
// callers promote each block's sums: they scale them and add them to a tile in FP32.
#pragma once

#include "core/arithmetic.hpp"
#include "cuda/ptx/wgmma.cuh"

namespace ng::sm90 {

// 64 rows at `a` times 2 x kSums rows at `b`. Both are shared addresses in sixteenths.
template <int kSums>
__device__ __forceinline__ void start_product(float (&block_sums)[kSums], uint32_t a, uint32_t b) {
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kScaleBlock; k += 32) {
    ptx::wgmma_e4m3(block_sums, ptx::wgmma_descriptor(a + k / 16), ptx::wgmma_descriptor(b + k / 16), k);
  }
  ptx::wgmma_commit_group();
}

// Stops the compiler from sinking a promotion below the next product, which would then need more registers.
template <int kSums>
__device__ __forceinline__ void pin(float (&sums)[kSums]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));
}

}  // namespace ng::sm90
