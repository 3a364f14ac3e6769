// A warpgroup's MMA over one K tile. The tensor core keeps too few bits to sum further than that, so callers
// promote its accumulators: they scale them and add them to a tile's own, in FP32.
#pragma once

#include "cuda/ptx/shuffle.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/cta.cuh"

namespace ng::sm90 {

inline constexpr int kMmaK = 32;  // of one instruction

// The MMAs that share out a swap-AB tile's tokens. The tallest have no registers for all their accumulators
// twice.
constexpr int chunks_for(int tokens) { return tokens > kFullTileM ? 2 : 1; }

// 64 rows at `a` times 2 x kSize rows at `b`. Both are shared addresses in sixteenths.
template <int kSize>
__device__ __forceinline__ void start_mma(float (&mma_accum)[kSize], uint32_t a, uint32_t b,
                                          int accumulate = 0) {
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kTileK; k += kMmaK) {
    ptx::wgmma_e4m3(mma_accum, ptx::wgmma_descriptor(a + k / 16), ptx::wgmma_descriptor(b + k / 16),
                    k == 0 ? accumulate : 1);
  }
  ptx::wgmma_commit_group();
}

// A warp's sixteen rows of wgmma's A operand over some bytes of K, in registers.
template <int kGroupK>
struct Fragment {
  uint32_t steps[kGroupK / kMmaK][4];
};

// Or the compiler would put the decoding off until the MMA needs it.
template <int kGroupK>
__device__ __forceinline__ void pin(Fragment<kGroupK>& fragment) {
#pragma unroll
  for (auto& step : fragment.steps)
    asm volatile("" : "+r"(step[0]), "+r"(step[1]), "+r"(step[2]), "+r"(step[3]));
}

// Decodes such fragments from weights in shared memory, where they lie in the swizzle of their row's length.
template <class Traits>
struct FragmentReader {
  static constexpr int kRowBytes = Traits::kRowBytes, kStepBytes = kRowBytes * kMmaK / kTileK;
  static constexpr bool kNibbles = kRowBytes < kTileK;
  Traits traits;
  int offset;  // of the thread's first weights

  __device__ __forceinline__ FragmentReader() {
    const int lane = lane_index();
    offset = kNibbles ? lane / 4 * kRowBytes + lane / 8 * 16 + lane % 4 * 2
                      : lane % 16 * kRowBytes + (lane / 16 ^ lane % 8) * 16;
  }

  __device__ __forceinline__ void read(Fragment<Traits::kGroupK>& fragment, const uint8_t* first_row,
                                       int group) const {
    constexpr int kSteps = Traits::kGroupK / kMmaK;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint8_t* stored = first_row + (offset ^ (group * kSteps + step) * kStepBytes);
      if constexpr (kNibbles) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          fragment.steps[step][i] =
              traits.decode4(*reinterpret_cast<const uint16_t*>(stored + i % 2 * 8 * kRowBytes + i / 2 * 8));
      } else {
        ptx::ldmatrix_x4(fragment.steps[step], ptx::shared_address(stored));
      }
    }
    pin(fragment);
  }
};

// Between a fence and a commit.
template <int kSize, int kGroupK>
__device__ __forceinline__ void issue_mma(float (&mma_accum)[kSize], const Fragment<kGroupK>& a, uint32_t b,
                                          int accumulate = 0) {
#pragma unroll
  for (int k = 0; k < kGroupK; k += kMmaK)
    ptx::wgmma_e4m3(mma_accum, a.steps[k / kMmaK], ptx::wgmma_descriptor(b + k / 16),
                    k == 0 ? accumulate : 1);
}

// The two values that one lane of each quad has.
__device__ __forceinline__ float2 from_quad_lane(float2 own, int lane) {
  return {__shfl_sync(gpu::kWholeWarp, own.x, lane, 4), __shfl_sync(gpu::kWholeWarp, own.y, lane, 4)};
}

// A zero that the compiler cannot see through. As an MMA's `accumulate`, it keeps that MMA in the very
// registers of the one before; the compiler would otherwise overlap the two, and spill.
__device__ __forceinline__ int opaque_zero(int not_negative) {
  return static_cast<unsigned>(not_negative) >> 31;
}

// For accumulators that an MMA is about to overwrite: it names them as inputs too, and zeroing them takes
// time.
template <int kSize>
__device__ __forceinline__ void leave_undefined(float (&accum)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "=f"(accum[i]));
}

// Stops the compiler from sinking a promotion below the next MMA, which would then need more registers.
//
// A promotion runs at half speed if both of its accumulators are in even, or both in odd, registers. The
// compiler avoids that, unless an epilogue stores neighbouring accumulators as one vector.
template <int kSize>
__device__ __forceinline__ void pin(float* accum) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(accum[i]));
}

}  // namespace ng::sm90
