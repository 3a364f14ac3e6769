// Asynchronous copies to and from shared memory, and global accesses with an L2 policy.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/l2_policy.hpp"

namespace ng::ptx {

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void cp_async_bulk_tensor(uint32_t destination, const CUtensorMap* map, int x,
                                                     int y, int z, uint64_t* barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void cp_async_bulk_tensor(uint32_t destination, const CUtensorMap* map, int x,
                                                     int y, int z, int w, uint64_t* barrier,
                                                     L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// To the same place, and the same barrier, in each CTA of the cluster that `ctas` has a bit for.
__device__ __forceinline__ void cp_async_bulk_tensor_multicast(uint32_t destination, const CUtensorMap* map,
                                                               int x, int y, int z, uint64_t* barrier,
                                                               uint16_t ctas, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(destination),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "h"(ctas), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Leaves `value` as it is unless the load is wanted. The compiler would branch around the address's sums.
template <int kBytes>
__device__ __forceinline__ void ld_global_if(bool wanted, uint32_t& value, const void* source) {
#define NG_LD_IF(type)                                                                       \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global." type " %0, [%1];\n}" \
               : "+r"(value)                                                                 \
               : "l"(source), "r"(static_cast<int>(wanted))                                  \
               : "memory")
  if constexpr (kBytes == 1) NG_LD_IF("u8");
  if constexpr (kBytes == 2) NG_LD_IF("u16");
  if constexpr (kBytes == 4) NG_LD_IF("u32");
#undef NG_LD_IF
}

// For bytes that nobody reads again. L2 fetches 256 of them.
__device__ __forceinline__ uint4 ld_global_once(const uint4* source) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(source));
  return value;
}

__device__ __forceinline__ void cp_async_bulk_prefetch_l2(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// From shared to global memory.
__device__ __forceinline__ void cp_async_bulk_tensor_store(const CUtensorMap* map, int x, int y, int z,
                                                           uint32_t source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(map),
               "r"(x), "r"(y), "r"(z), "r"(source)
               : "memory");
}

__device__ __forceinline__ void cp_async_bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when this thread's committed bulk stores have read their sources.
__device__ __forceinline__ void cp_async_bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void cp_async_bulk(uint32_t destination, const void* source, int bytes,
                                              uint64_t* barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// Bypasses L1. It takes no L2 policy: with one, ptxas 13.0 can emit an
// illegal instruction.
__device__ __forceinline__ void cp_async_16(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source));
}

__device__ __forceinline__ void cp_async_4(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

// These read only the first `bytes`, and write zeros after them. On a miss, L2 fetches 256 bytes.
__device__ __forceinline__ void cp_async_16(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void cp_async_8(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 8, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void cp_async_4(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(bytes)
               : "memory");
}

// The same, but L2 fetches no more than it must. A long row's further bytes would be evicted before their
// turn.
__device__ __forceinline__ void cp_async_16_alone(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One arrival, made when this thread's cp.async copies have landed.
__device__ __forceinline__ void cp_async_mbarrier_arrive(uint64_t* barrier) {
  mbarrier_top_up(barrier);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ int ld_acquire(const int* source) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ void red_release_increment(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns what the counter held.
__device__ __forceinline__ int atom_release_add(int* counter, int amount) {
  int before;
  asm volatile("atom.release.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

__device__ __forceinline__ void st_global_16(void* destination, uint4 value, L2Policy policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(destination), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy));
}

// With a predicate, where the compiler would make a branch.
__device__ __forceinline__ void st_global_8_if(bool wanted, void* destination, uint2 value, L2Policy policy) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p st.global.L2::cache_hint.v2.u32 [%0], {%1, %2}, %3;\n}" ::
          "l"(destination),
      "r"(value.x), "r"(value.y), "l"(policy), "r"(static_cast<int>(wanted)));
}

// Drops a 128-byte line from L2 without writing it back. Its contents become undefined.
__device__ __forceinline__ void discard_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace ng::ptx
