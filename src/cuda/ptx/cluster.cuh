// Clusters of CTAs, and each other's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace ng::ptx {

// Where one of this CTA's shared addresses lies in CTA `rank` of the cluster.
__device__ __forceinline__ uint32_t mapa(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Waits for every thread of the cluster that has not exited. It orders no ordinary stores.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Makes this thread's new barriers visible to those who pass the next cluster_sync.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <int kArrivals>
__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "n"(kArrivals * kArrivalWeight)
               : "memory");
}

// For the first phase of a barrier that counts other CTAs' stores.
__device__ __forceinline__ void mbarrier_wait_cluster(uint64_t* barrier) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra again;\n"
      "}" ::"r"(shared_address(barrier))
      : "memory");
}

// Stores four values in another CTA, and counts their bytes at a barrier there.
__device__ __forceinline__ void st_async(uint32_t destination, float4 four, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          destination),
      "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(barrier)
      : "memory");
}

}  // namespace ng::ptx
