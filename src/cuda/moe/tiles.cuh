// From a ticket to the weights it needs, for a whole warp at once.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/parts/warp.cuh"

namespace ng::gpu {

__device__ __forceinline__ ExpertTable expert_table_at(const int* table, int experts) {
  return {table, table + experts + 1};
}

__device__ __forceinline__ Work work_of(int ticket, const MoeSchedule& schedule, const ExpertTable& table) {
  // Two rounds of a 32-way search cover kMaxExperts.
  return schedule.work(ticket, table, [&](int row_tile) {
    const auto last_not_after = [&](int expert) {
      return __popc(__ballot_sync(kWholeWarp, table.tile_begin[min(expert, schedule.experts)] <= row_tile)) -
             1;
    };
    const int coarse = 32 * last_not_after(32 * lane_index());
    return coarse + last_not_after(coarse + lane_index());
  });
}

// A tile's weights are two halves of 128 rows: gate and up, or the lower and upper rows of down.
__device__ __forceinline__ int first_weight_row(const MoeParams& params, const Work& work, int half) {
  if (work.kind == WorkKind::kDown) return work.column * kTileColumns + half * kScaleBlock;
  return work.column * kScaleBlock + half * params.intermediate_size;
}

}  // namespace ng::gpu
