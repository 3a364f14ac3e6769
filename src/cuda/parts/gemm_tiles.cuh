// Finding a GEMM's tiles on the device, however its rows are grouped. A whole warp does this together.
#pragma once

#include "cuda/parts/group_table.cuh"
#include "cuda/parts/numbers.cuh"
#include "plan/gemm_schedule.hpp"

namespace ng::gpu {

// Fills a GroupTable from offsets or counts. Masked groups are listed as if their live rows were packed.
__device__ __forceinline__ void build_group_table(const GemmSchedule& schedule, Grouping grouping,
                                                  const View& groups, int* row_begin) {
  const bool counts = grouping == Grouping::kCounts;
  int* tile_begin = row_begin + schedule.groups + 1;
#pragma unroll 2
  for (int i = lane_index(); i <= schedule.groups; i += kLanes) {
    const int source = counts ? i - 1 : i;
    const int64_t given = source < 0 ? 0 : load_integer(groups, source * groups.col_stride);
    row_begin[i] = static_cast<int>(max(int64_t{0}, min(given, int64_t{schedule.rows})));
  }
  if (lane_index() == 0) tile_begin[0] = 0;
  __syncwarp();
  const auto next_row = [counts](int earlier, int value) {
    return counts ? earlier + value : max(earlier, value);
  };
  int row = row_begin[0], tile = 0;
#pragma unroll 1
  for (int first = 0; first < schedule.groups; first += kLanes) {
    const int group = first + lane_index();
    const int end = next_row(row, scan_lanes(group < schedule.groups ? row_begin[group + 1] : 0, next_row));
    const int earlier_end = __shfl_up_sync(kWholeWarp, end, 1);
    const int tiles = schedule.row_tiling.tiles_for(end - (lane_index() == 0 ? row : earlier_end));
    const int tile_end = tile + sum_up_to_own_lane(tiles);
    if (group < schedule.groups) {
      row_begin[group + 1] = end;
      tile_begin[group + 1] = tile_end;
    }
    row = __shfl_sync(kWholeWarp, end, kLanes - 1);
    tile = __shfl_sync(kWholeWarp, tile_end, kLanes - 1);
  }
  __syncwarp();
}

// A masked tile's rows are numbered within its group. The group is -1 for a band that has none.
__device__ __forceinline__ TilePlace gemm_tile(const GemmSchedule& schedule, Grouping grouping,
                                               const View& groups, const GroupTable& table, int index) {
  TilePlace tile = is_counted(grouping) ? schedule.row_tiling.locate(index, schedule.n_tiles, table,
                                                                     GroupFinder{table, schedule.groups})
                                        : schedule.dense_tile(index);
  if (grouping == Grouping::kCounts) tile.first_row -= table.row_begin[tile.group];
  if (grouping == Grouping::kBands) {
    const int64_t group = load_integer(groups, tile.first_row / kBandRows * groups.col_stride);
    tile.group = group >= 0 && group < schedule.groups ? static_cast<int>(group) : -1;
  }
  return tile;
}

}  // namespace ng::gpu
