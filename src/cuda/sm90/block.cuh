// What every Hopper kernel's block has: eight math warps first, and shared memory aligned for the swizzle.
#pragma once

#include "cuda/parts/ring.cuh"
#include "plan/sm90_layout.hpp"

// For large lambdas: a call anywhere in a kernel makes the compiler serialise its wgmma.
#define NG_INLINE __attribute__((always_inline))

namespace ng::sm90 {

inline constexpr int kMathThreads = kMathWarps * 32;

extern __shared__ __align__(kSwizzleBytes) uint8_t shared_memory[];

__device__ __forceinline__ void sync_math_threads() { ptx::bar_sync(1, kMathThreads); }

}  // namespace ng::sm90
