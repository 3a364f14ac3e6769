// Barriers in shared memory, named barriers, fences and register reallocation.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Shared memory is addressed by 32-bit offsets, which cost half the registers of pointers.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// racecheck does not see that one lane's arrival after __syncwarp stands for the whole warp. So in a build
// for it every lane arrives, and any other arrival counts as 32.
#ifdef NG_RACECHECK
inline constexpr int kArrivalWeight = 32;
#else
inline constexpr int kArrivalWeight = 1;
#endif

// All but the last unit of an arrival's weight.
__device__ __forceinline__ void mbarrier_top_up(uint64_t* barrier) {
  if constexpr (kArrivalWeight > 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "n"(kArrivalWeight - 1)
                 : "memory");
  }
}

__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals * kArrivalWeight)
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t* barrier) {
  mbarrier_top_up(barrier);
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// One arrival that stands for everything the warp has done so far. is_chosen() is true in one lane.
template <class IsChosen>
__device__ __forceinline__ void mbarrier_arrive_warp(uint64_t* barrier, IsChosen is_chosen) {
  __syncwarp();
  if (kArrivalWeight > 1 || is_chosen())
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The same if `wanted`, which holds in every lane or in none, without a branch.
__device__ __forceinline__ void mbarrier_arrive_warp_if(uint64_t* barrier, bool wanted) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred chosen, p;\n"
      "elect.sync _|chosen, 0xFFFFFFFF;\n"
      "setp.ne.or.b32 chosen, %2, 1, chosen;\n"
      "setp.ne.and.b32 p, %1, 0, chosen;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(shared_address(barrier)),
      "r"(static_cast<int>(wanted)), "n"(kArrivalWeight)
      : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint64_t* barrier, int bytes) {
  mbarrier_top_up(barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ bool mbarrier_test_wait(uint64_t* barrier, uint32_t parity) {
  int done;
  asm volatile(
      "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done != 0;
}

// The loop is inside the PTX so that the compiler keeps treating the warp as converged.
__device__ __forceinline__ void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void mbarrier_wait_unless(bool known, uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "setp.ne.b32 done, %2, 0;\n"
      "@done bra.uni after;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "after:\n"
      "}" ::"r"(shared_address(barrier)),
      "r"(parity), "r"(static_cast<int>(known))
      : "memory");
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect_sync() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

__device__ __forceinline__ void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting at it.
__device__ __forceinline__ void barrier_arrive(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// As bar_sync, for warps that come to it at different places in the code.
__device__ __forceinline__ void barrier_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders ordinary accesses to shared memory against those of TMA and wgmma.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory.
__device__ __forceinline__ void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ng::ptx
