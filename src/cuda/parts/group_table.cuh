// A GroupTable in shared memory, searched by a whole warp at once.
#pragma once

#include "cuda/parts/warp.cuh"
#include "plan/tiles.hpp"

namespace ng::gpu {

__device__ __forceinline__ GroupTable group_table_at(const int* table, int groups) {
  return {table, table + groups + 1};
}

struct GroupFinder {
  const GroupTable& table;
  int groups;

  // The group that owns an M tile. Two rounds of a 32-way search cover kMaxExperts.
  __device__ __forceinline__ int operator()(int m_tile) const {
    const auto last_not_after = [&](int group) {
      return __popc(__ballot_sync(kWholeWarp, table.tile_begin[min(group, groups)] <= m_tile)) - 1;
    };
    const int coarse = 32 * last_not_after(32 * lane_index());
    return coarse + last_not_after(coarse + lane_index());
  }
};

}  // namespace ng::gpu
