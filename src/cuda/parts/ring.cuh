// The barrier protocol of a ring of buffers in shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace ng::gpu {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

// Volatile, so that what is worked out from it is not hoisted into registers that a main loop needs.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ int lane_index() { return static_cast<int>(thread_index() % 32); }

// Tells the compiler that every lane has the same value, so that it can use uniform registers and branches.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(thread_index() / 32)); }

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

  __device__ __forceinline__ void init(int writer_arrivals, int reader_warps) {
    for (int slot = 0; slot < kMaxSlots; ++slot) {
      ptx::mbarrier_init(&full[slot], writer_arrivals);
      ptx::mbarrier_init(&empty[slot], reader_warps);
    }
  }

  __device__ __forceinline__ void wait_empty(Cursor at) { ptx::mbarrier_wait(&empty[at.slot], at.lap ^ 1); }
  __device__ __forceinline__ void wait_full(Cursor at) { ptx::mbarrier_wait(&full[at.slot], at.lap); }
  __device__ __forceinline__ void release(Cursor at) { warp_arrive(&empty[at.slot]); }
};

}  // namespace ng::gpu
