// The warp that finds a block's tiles. Equal tiles are dealt out in turn. Those of groups differ in cost, so
// blocks would drift apart, finish unevenly and stop sharing weights in L2: they draw tickets instead.
#pragma once

#include "cuda/parts/group_table.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/gemm/shared.cuh"

namespace ng::sm90 {

template <class Combine>
__device__ __forceinline__ int scan_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < gpu::kLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(gpu::kWholeWarp, value, distance);
    if (lane_index() >= distance) value = combine(earlier, value);
  }
  return value;
}

// Masked groups are listed as if their live rows were packed.
__device__ __forceinline__ void build_group_table(const GemmParams& params, int* row_begin) {
  const GemmSchedule& schedule = params.schedule;
  const bool counts = params.grouping == Grouping::kCounts;
  int* tile_begin = row_begin + schedule.groups + 1;
#pragma unroll 2
  for (int i = lane_index(); i <= schedule.groups; i += gpu::kLanes) {
    const int source = counts ? i - 1 : i;
    const int64_t given =
        source < 0 ? 0 : gpu::load_integer(params.groups, source * params.groups.col_stride);
    row_begin[i] = static_cast<int>(max(int64_t{0}, min(given, int64_t{schedule.rows})));
  }
  __syncwarp();
  const auto next_row = [counts](int earlier, int value) {
    return counts ? earlier + value : max(earlier, value);
  };
  int row = row_begin[0], tile = 0;
  tile_begin[0] = 0;
#pragma unroll 1
  for (int first = 0; first < schedule.groups; first += gpu::kLanes) {
    const int group = first + lane_index();
    const int end = next_row(row, scan_lanes(group < schedule.groups ? row_begin[group + 1] : 0, next_row));
    const int earlier_end = __shfl_up_sync(gpu::kWholeWarp, end, 1);
    const int tiles = row_tiles_for(end - (lane_index() == 0 ? row : earlier_end), schedule.width);
    const int tile_end = tile + scan_lanes(tiles, [](int a, int b) { return a + b; });
    if (group < schedule.groups) {
      row_begin[group + 1] = end;
      tile_begin[group + 1] = tile_end;
    }
    row = __shfl_sync(gpu::kWholeWarp, end, gpu::kLanes - 1);
    tile = __shfl_sync(gpu::kWholeWarp, tile_end, gpu::kLanes - 1);
  }
  __syncwarp();
}

// The group is -1 for a band that has none.
__device__ __forceinline__ GemmWork work_at(const GemmParams& params, const GroupTable& table, int index) {
  const GemmSchedule& schedule = params.schedule;
  RowTile tile = is_counted(params.grouping) ? locate_tile(index, schedule.columns, schedule.width, table,
                                                           gpu::GroupFinder{table, schedule.groups})
                                             : schedule.dense_tile(index);
  const bool counts = params.grouping == Grouping::kCounts;
  // Whether tokens and outputs are enough traffic to push evict-first weights out of L2.
  const bool crowded =
      params.grouping == Grouping::kBands ||
      (is_counted(params.grouping) && table.row_begin[schedule.groups] - table.row_begin[0] >
                                          3 * kRowStep / 2 * int64_t{table.tile_begin[schedule.groups]});
  if (counts) tile.first_row -= table.row_begin[tile.group];
  if (params.grouping == Grouping::kBands) {
    const int64_t group =
        gpu::load_integer(params.groups, tile.first_row / kBandRows * params.groups.col_stride);
    tile.group = group >= 0 && group < schedule.groups ? static_cast<int>(group) : -1;
  }
  return {tile.first_row,          tile.rows,  tile.column,
          counts ? tile.group : 0, tile.group, tile.shares_weights || crowded};
}

__device__ __forceinline__ void schedule_tiles(const GemmParams& params) {
  GemmControl& shared = gemm_control();
  const GemmSchedule& schedule = params.schedule;
  gpu::Cursor at;
  const auto publish = [&](const GemmWork& work) {
    shared.job_ring.wait_empty(at);
    if (lane_index() == 0) shared.jobs[at.slot] = work;
    gpu::warp_arrive(&shared.job_ring.full[at.slot]);
    at.advance(kGemmJobs);
  };

  if (params.grouping != Grouping::kNone) ptx::griddepcontrol_wait();
  int* table_memory = reinterpret_cast<int*>(shared_memory + params.layout.group_table);
  const GroupTable table = gpu::group_table_at(table_memory, schedule.groups);
  int tiles = schedule.dense_tiles();
  if (is_counted(params.grouping)) {
    build_group_table(params, table_memory);
    tiles = gpu::uniform(table.tile_begin[schedule.groups]) * schedule.columns;
  }

  int stages_published = 0;
#pragma unroll 1
  for (int index = schedule.first_tile(blockIdx.x); index < tiles;) {
    GemmWork work = work_at(params, table, index);
    work.last = index + schedule.teams >= tiles;
    if (gpu::uniform(work.group) >= 0) {
      publish(work);
      stages_published += schedule.k_blocks;
    }
    if (params.tickets != nullptr) {
      // A ticket drawn early is one that an idle block cannot take, so draw only just in time.
      while (gpu::uniform(stages_published - shared.stages_loaded) > params.lookahead) __nanosleep(100);
      index = gpu::uniform(lane_index() == 0 ? atomicAdd(params.tickets, 1) : 0);
    }
    index += schedule.teams;
  }
  publish({.token_group = -1});
}

}  // namespace ng::sm90
