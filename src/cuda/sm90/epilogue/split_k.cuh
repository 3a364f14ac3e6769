// Where a cluster shares a tile's K, each consumer warp's accumulators are added up in one of its CTAs, in a
// fixed order.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/cta.cuh"
#include "cuda/sm90/gemm_params.hpp"

namespace ng::sm90 {

// Returns whether this warp has the totals. Such a CTA has one tile, so its stages are free to receive.
// Neighbours travel swapped, which is how registers hold them (see pin).
template <int kSize>
__device__ __forceinline__ bool reduce_split_k(const GemmParams& params, float (&accum)[kSize], int warp,
                                               uint64_t* barriers) {
  constexpr int kWarpBytes = kSize * gpu::kLanes * 4;
  const GemmSchedule& schedule = params.schedule;
  const int part = schedule.k_range(blockIdx.x).part;
  const int turn = schedule.split_k.quotient(warp), owner = warp - turn * schedule.split_k.value;
  const int others = schedule.split_k.value - 1;
  uint64_t* arrived = &barriers[warp];
  uint8_t* inbox =
      shared_memory + params.layout.stages.first_stage + turn * others * kWarpBytes + lane_index() * 16;
  if (part == owner && ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(arrived, others * kWarpBytes);
  __syncwarp();
  ptx::cluster_sync();

  if (part != owner) {
    const int rank = owner * schedule.multicast + (blockIdx.x & (schedule.multicast - 1));
    const uint32_t to =
        ptx::mapa(ptx::shared_address(inbox) + (part - (part > owner ? 1 : 0)) * kWarpBytes, rank);
    const uint32_t barrier = ptx::mapa(ptx::shared_address(arrived), rank);
#pragma unroll
    for (int i = 0; i < kSize; i += 4)
      ptx::st_async(to + i * gpu::kLanes * 4, {accum[i + 1], accum[i], accum[i + 3], accum[i + 2]}, barrier);
    return false;
  }
  ptx::mbarrier_wait_cluster(arrived);
#pragma unroll 1
  for (int other = 0; other < others; ++other, inbox += kWarpBytes) {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(inbox + i * gpu::kLanes * 4);
      accum[i] += four.y;
      accum[i + 1] += four.x;
      accum[i + 2] += four.w;
      accum[i + 3] += four.z;
    }
  }
  return true;
}

}  // namespace ng::sm90
