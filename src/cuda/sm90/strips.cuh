// Matrix-vector products on the tensor cores, for decode. A strip is 16 weight rows by one block of K, and
// has a vector of its own. A stage holds eight strips, one for each math warp: they are wgmma's M operand,
// their eight vectors are its N operand, and each warp keeps only its own column of the result.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/parts/ring.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/block.cuh"
#include "cuda/sm90/product.cuh"

namespace ng::sm90 {

// One warp cannot issue such small copies fast enough.
inline constexpr int kLoadWarps = 4;
inline constexpr int kStripsPerLoader = kMathWarps / kLoadWarps;
inline constexpr int kStripThreads = (kMathWarps + kLoadWarps) * 32;
inline constexpr int kVectorsAtOnce = kMathThreads / gpu::kGroupLanes;

// Two blocks of one kernel on an SM would share its bandwidth while another SM idles. Registers keep the up
// blocks apart, and shared memory the down blocks; one of each still fits.
constexpr int kUpRegisters = 88;
constexpr int kDownRegisters = 80;
static_assert(2 * kUpRegisters * kStripThreads > 65536 &&
              (kUpRegisters + kDownRegisters) * kStripThreads <= 65536);

// Exact for values below 2^20, and far quicker than integer division.
__device__ __forceinline__ int small_quotient(int value, int divisor) {
  return static_cast<int>(__fdividef(value + 0.5F, divisor));
}

struct StripRing {
  gpu::Ring<kMaxStripStages> barriers;
  float weight_scales[kMaxStripStages][kMathWarps][2];  // of each strip's upper and lower eight rows

  __device__ __forceinline__ void init() {
    barriers.init(2 * kLoadWarps, kMathWarps);
    ptx::fence_proxy_async();
  }

  // A loading warp's share of a stage, the first `strips` of its own. For each, copy(i, destination, barrier)
  // starts the weights, and scale(i, r) points to the scale of row group r.
  template <class Copy, class Scale>
  __device__ __forceinline__ void load(gpu::Cursor at, const uint8_t* stages, int loader, int strips,
                                       Copy copy, Scale scale) {
    barriers.wait_empty(at);
    if (!ptx::elect_sync()) return;
    uint64_t* full = &barriers.full[at.slot];
    ptx::mbarrier_arrive_expect_tx(full, max(0, min(strips, kStripsPerLoader)) * kStripBytes);
#pragma unroll
    for (int i = 0; i < kStripsPerLoader; ++i) {
      if (i >= strips) break;
      const int strip = loader * kStripsPerLoader + i;
      copy(i, ptx::shared_address(stages + at.slot * kStripStageBytes + strip * kStripBytes), full);
      for (int r = 0; r < 2; ++r)
        ptx::cp_async_4(ptx::shared_address(&weight_scales[at.slot][strip][r]), scale(i, r));
    }
    ptx::cp_async_mbarrier_arrive(full);
  }

  // With g = lane / 4, returns the scaled products of the strip's rows g and g + 8. Frees the stage.
  __device__ __forceinline__ float2 multiply(gpu::Cursor at, const uint8_t* stages, const uint8_t* vectors,
                                             int warp, float vector_scale) {
    float sums[4];
    barriers.wait_full(at);
    start_product(sums,
                  ptx::shared_address(stages + at.slot * kStripStageBytes + warp / 4 * 4 * kStripBytes) / 16,
                  ptx::shared_address(vectors) / 16);
    const float upper_scale = weight_scales[at.slot][warp][0] * vector_scale;
    const float lower_scale = weight_scales[at.slot][warp][1] * vector_scale;
    ptx::wgmma_wait_group<0>(sums);
    barriers.release(at);
    const int holder = (gpu::lane_index() & ~3) | warp / 2;
    return {__shfl_sync(gpu::kWholeWarp, warp % 2 == 0 ? sums[0] : sums[1], holder) * upper_scale,
            __shfl_sync(gpu::kWholeWarp, warp % 2 == 0 ? sums[2] : sums[3], holder) * lower_scale};
  }
};

// Eight lanes store each vector, in wgmma's swizzle.
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, uint4 bytes) {
  reinterpret_cast<uint4*>(vectors + vector * kScaleBlock)[(gpu::lane_index() ^ vector) % gpu::kGroupLanes] =
      bytes;
}

}  // namespace ng::sm90
