// The barrier protocol of a ring of buffers in shared memory.
#pragma once

#include "cuda/parts/warp.cuh"
#include "cuda/ptx/barrier.cuh"

namespace ng::gpu {

__device__ __forceinline__ void warp_arrive(uint64_t* barrier) {
  ptx::mbarrier_arrive_warp(barrier, [] { return ptx::elect_sync(); });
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

  // By one thread.
  __device__ __forceinline__ void init_alone(int writer_arrivals, int reader_warps) {
    init<1>(0, writer_arrivals, reader_warps);
  }

  // By one thread in each of kWarps warps.
  template <int kWarps>
  __device__ __forceinline__ void init(int warp, int writer_arrivals, int reader_warps) {
#pragma unroll
    for (int first = 0; first < kMaxSlots; first += kWarps) {
      if (first + warp >= kMaxSlots) break;
      ptx::mbarrier_init(&full[first + warp], writer_arrivals);
      ptx::mbarrier_init(&empty[first + warp], reader_warps);
    }
  }

  __device__ __forceinline__ void wait_empty(Cursor at) { ptx::mbarrier_wait(&empty[at.slot], at.lap ^ 1); }
  __device__ __forceinline__ void wait_full(Cursor at) { ptx::mbarrier_wait(&full[at.slot], at.lap); }
  __device__ __forceinline__ void release(Cursor at) { warp_arrive(&empty[at.slot]); }
};

}  // namespace ng::gpu
