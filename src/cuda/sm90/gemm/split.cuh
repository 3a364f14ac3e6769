// Where a cluster shares a tile's K, each math warp's sums are added up in one of its blocks, in a fixed
// order.
#pragma once

#include "cuda/sm90/gemm/shared.cuh"

namespace ng::sm90 {

// Returns whether this warp has the totals. Such a block has one tile, so its stages are free to receive.
// Neighbours travel swapped, which is how registers hold them (see pin).
template <int kSums>
__device__ __forceinline__ bool add_up_parts(const GemmParams& params, float (&sums)[kSums], int warp) {
  constexpr int kWarpBytes = kSums * gpu::kLanes * 4;
  const GemmSchedule& schedule = params.schedule;
  const int part = schedule.k_range(blockIdx.x).part;
  const int turn = schedule.split.quotient(warp), owner = warp - turn * schedule.split.value;
  const int others = schedule.split.value - 1;
  uint64_t* arrived = &gemm_control().sums_arrived[warp];
  uint8_t* inbox =
      shared_memory + params.layout.stages.first_stage + turn * others * kWarpBytes + lane_index() * 16;
  if (part == owner && ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(arrived, others * kWarpBytes);
  __syncwarp();
  ptx::cluster_sync();

  if (part != owner) {
    const int rank = owner * schedule.pair + (blockIdx.x & (schedule.pair - 1));
    const uint32_t to =
        ptx::mapa(ptx::shared_address(inbox) + (part - (part > owner ? 1 : 0)) * kWarpBytes, rank);
    const uint32_t barrier = ptx::mapa(ptx::shared_address(arrived), rank);
#pragma unroll
    for (int i = 0; i < kSums; i += 4)
      ptx::st_async(to + i * gpu::kLanes * 4, {sums[i + 1], sums[i], sums[i + 3], sums[i + 2]}, barrier);
    return false;
  }
  ptx::mbarrier_wait_cluster(arrived);
#pragma unroll 1
  for (int other = 0; other < others; ++other, inbox += kWarpBytes) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(inbox + i * gpu::kLanes * 4);
      sums[i] += four.y;
      sums[i + 1] += four.x;
      sums[i + 2] += four.w;
      sums[i + 3] += four.z;
    }
  }
  return true;
}

}  // namespace ng::sm90
