// The warp that finds a block's tiles. Equal tiles are dealt out in turn. Those of groups differ in cost, so
// blocks would drift apart, finish unevenly and stop sharing weights in L2: they draw tickets instead.
#pragma once

#include "cuda/parts/product_tiles.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/gemm/loaders.cuh"

namespace ng::sm90 {

__device__ __forceinline__ GemmWork work_at(const GemmParams& params, const GroupTable& table, int index) {
  const GemmSchedule& schedule = params.schedule;
  if (params.grouping == Grouping::kNone) return dense_work(schedule, index);
  const RowTile tile = gpu::product_tile(schedule, params.grouping, params.groups, table, index);
  const bool counts = params.grouping == Grouping::kCounts;
  // Whether tokens and outputs are enough traffic to push evict-first weights out of L2.
  const bool crowded =
      params.grouping == Grouping::kBands ||
      (is_counted(params.grouping) && table.row_begin[schedule.groups] - table.row_begin[0] >
                                          3 * kRowStep / 2 * int64_t{table.tile_begin[schedule.groups]});
  return {tile.first_row,          tile.rows,  tile.column,
          counts ? tile.group : 0, tile.group, tile.shares_weights || crowded};
}

template <class Tiles>
__device__ __forceinline__ void schedule_tiles(const GemmParams& params) {
  GemmControl& shared = gemm_control();
  const GemmSchedule& schedule = params.schedule;
  gpu::Cursor at, factor_slot;
  const auto publish = [&](const GemmWork& work) {
    shared.job_ring.wait_empty(at);
    if (lane_index() == 0) shared.jobs[at.slot] = work;
    gpu::warp_arrive(&shared.job_ring.full[at.slot]);
    at.advance(kGemmJobs);
  };

  wait_for_setup(params);
  if (params.grouping != Grouping::kNone) ptx::griddepcontrol_wait();
  int* table_memory = reinterpret_cast<int*>(shared_memory + params.layout.group_table);
  const GroupTable table = gpu::group_table_at(table_memory, schedule.groups);
  int tiles = schedule.dense_tiles();
  if (is_counted(params.grouping)) {
    gpu::build_group_table(schedule, params.grouping, params.groups, table_memory);
    tiles = gpu::uniform(table.tile_begin[schedule.groups]) * schedule.columns;
  }

  int stages_published = 0;
#pragma unroll 1
  for (int index = schedule.first_tile(blockIdx.x); index < tiles;) {
    GemmWork work = work_at(params, table, index);
    work.last = index + schedule.teams >= tiles;
    if (gpu::uniform(work.group) >= 0) {
      publish(work);
      if (params.has_factors) load_factors<Tiles>(params, uniform_copy(work), factor_slot);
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
  ptx::cp_async_wait_all();
}

}  // namespace ng::sm90
