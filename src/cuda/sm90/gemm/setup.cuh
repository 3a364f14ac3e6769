// A block's start. One warp alone runs slowly, and each line of the parameters misses the cache at first, so
// the warps prepare different things at once: all of it delays the first load.
#pragma once

#include "cuda/sm90/gemm/shared.cuh"

namespace ng::sm90 {

// By the math warps.
__device__ __forceinline__ void set_up(const GemmParams& params, int warp) {
  GemmControl& shared = gemm_control();
  if (warp < 3 && ptx::elect_sync()) {
    if (warp == 0) {
      pipeline().stages.init_alone(1, kMathWarps * params.schedule.pair);
    } else if (warp == 1) {
      shared.job_ring.init_alone(1,
                                 kMathWarps + 1 + (params.loads_scales ? 1 : 0) + (params.hands_off ? 1 : 0));
      shared.stages_loaded = 0;
    } else {
      pipeline().scales.init_alone(gpu::kLanes, kMathWarps);
      shared.factor_ring.init_alone(gpu::kLanes + 1, kMathWarps);
      shared.output_ring.init_alone(kMathWarps, 1);
#pragma unroll
      for (uint64_t& arrived : shared.sums_arrived) ptx::mbarrier_init(&arrived, 1);
    }
    ptx::fence_mbarrier_init();
  }
  if (params.has_factors && params.loads_scales) fill_scales_with_ones<kMathThreads>(params.layout.stages);
}

__device__ __forceinline__ void prefetch_maps(const GemmParams& params) {
  if (!ptx::elect_sync()) return;
  const auto prefetch = [](const auto& maps, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) ptx::prefetch_tensormap(&maps[i]);
  };
  prefetch(params.weight_maps, params.weight_boxes.count);
  prefetch(params.token_maps, params.token_boxes.count);
}

// Every warp calls this once, before it touches shared memory.
__device__ __forceinline__ void wait_for_setup(const GemmParams& params) {
  __syncwarp();
  ptx::barrier_sync(2, kBlockThreads);
  if (params.schedule.pair > 1) ptx::cluster_sync();
}

}  // namespace ng::sm90
