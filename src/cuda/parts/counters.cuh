// Waiting for other CTAs' work.
#pragma once

#include "cuda/parts/warp.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/moe_schedule.hpp"

namespace ng::gpu {

// Afterwards the warp sees everything that was written before the counter was raised. The whole warp polls:
// a spin in one lane would make the compiler give up uniform registers in all the code around it.
__device__ __forceinline__ void wait_for(const int* counters, Condition condition) {
  if (uniform(condition.target) == 0) return;
  while (__any_sync(kWholeWarp, ptx::ld_acquire(counters + condition.counter) < condition.target)) {
  }
}

}  // namespace ng::gpu
