// The barrier protocol of a ring of buffers in shared memory.
#pragma once

#include "cuda/parts/warp.cuh"
#include "cuda/ptx/barrier.cuh"

namespace ng::gpu {

// One arrival that stands for everything the warp has done so far.
__device__ __forceinline__ void warp_arrive(uint64_t* barrier) {
  __syncwarp();
  if (ptx::elect_sync()) ptx::mbarrier_arrive(barrier);
}

// Each role walks the ring with a cursor of its own.
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  __device__ __forceinline__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

template <int kMaxSlots>
struct Ring {
  uint64_t full[kMaxSlots];
  uint64_t empty[kMaxSlots];

  // By a whole warp.
  __device__ __forceinline__ void init(int writer_arrivals, int reader_warps) {
    if (const unsigned slot = threadIdx.x % kLanes; slot < kMaxSlots) {
      ptx::mbarrier_init(&full[slot], writer_arrivals);
      ptx::mbarrier_init(&empty[slot], reader_warps);
    }
  }

  __device__ __forceinline__ void wait_empty(Cursor at) { ptx::mbarrier_sleep(&empty[at.slot], at.lap ^ 1); }
  __device__ __forceinline__ void wait_full(Cursor at) { ptx::mbarrier_wait(&full[at.slot], at.lap); }
  __device__ __forceinline__ void sleep_until_full(Cursor at) { ptx::mbarrier_sleep(&full[at.slot], at.lap); }
  __device__ __forceinline__ void release(Cursor at) { warp_arrive(&empty[at.slot]); }
};

}  // namespace ng::gpu
