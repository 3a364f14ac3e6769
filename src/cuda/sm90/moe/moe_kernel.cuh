// The whole layer after the sort, in one persistent kernel: up tiles, down tiles and the combine are tickets
// of one queue (plan/moe_schedule.hpp), so memory stays busy from one phase to the next.
//
// A block is eight math warps and four helpers. The scheduler turns tickets into jobs, which the rest follow.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/combine.cuh"
#include "cuda/sm90/moe/loaders.cuh"
#include "cuda/sm90/moe/moe_kernel.hpp"
#include "cuda/sm90/moe/store_partials.cuh"
#include "cuda/sm90/tiles/store_hidden.cuh"

namespace ng::sm90 {

enum Warp { kScheduleWarp = kMathWarps, kOperandWarp, kScaleWarp, kSignalWarp };

__device__ __forceinline__ WorkKind kind_of(const Job& job) {
  return static_cast<WorkKind>(gpu::uniform(static_cast<int>(job.work.kind)));
}

// Calls handle(job, its cursor) for each job until the scheduler says stop.
template <class Handle>
__device__ __forceinline__ void for_each_job(Handle handle) {
  for (Cursor at;; at.advance(kJobs)) {
    control().job_ring.wait_full(at);
    const Job& job = control().jobs[at.slot];
    if (kind_of(job) == WorkKind::kStop) return;
    handle(job, at);
  }
}

__device__ __forceinline__ void schedule_jobs(const MoeParams& params) {
  Control& shared = control();
  const MoeSchedule& schedule = params.schedule;
  const auto draw = [&] {
    return lane_index() == 0 ? atomicAdd(params.counters + MoeSchedule::kTicketCounter, 1) : 0;
  };
  int drawn = draw();

  int* table = shared_expert_table(params);
  copy_words(table, params.expert_table, 2 * (schedule.experts + 1));
  ptx::cp_async_wait_all();
  __syncwarp();

  const GroupTable experts = gpu::group_table_at(table, schedule.experts);
  int stages_published = 0, last_stages = 0;
  for (Cursor at;; at.advance(kJobs)) {
    const int ticket = gpu::uniform(drawn);
    // Short jobs go by faster than a ticket comes back, so the next is drawn now if it will be due at once.
    // It is taken to be as long as the last; the margin keeps a small lookahead from ever drawing ahead.
    const bool drawn_ahead =
        last_stages > 0 &&
        gpu::uniform(stages_published + last_stages - shared.stages_loaded) + 2 <= params.lookahead;
    if (drawn_ahead) drawn = draw();
    const Work work = schedule.work(ticket, experts, gpu::GroupFinder{experts, schedule.experts});
    Job& job = shared.jobs[at.slot];
    shared.job_ring.wait_empty(at);
    if (lane_index() == 0) job.work = work;
    if (work.kind == WorkKind::kUp) copy_words(job.pairs, params.sorted_pairs + work.first_row, work.rows);
    if (params.scales_last && (work.kind == WorkKind::kUp || work.kind == WorkKind::kDown))
      copy_row_scales(params, work, job.weight_scales);
    if (work.kind == WorkKind::kCombine) {
      copy_words(job.router_weights, params.pair_weights + work.first_row * params.top_k.count,
                 work.rows * params.top_k.count);
    }
    ptx::cp_async_mbarrier_arrive(&shared.job_ring.full[at.slot]);
    gpu::warp_arrive(&shared.job_ring.full[at.slot]);
    if (work.kind == WorkKind::kStop) return;

    // A ticket drawn early is one that an idle block cannot take, so draw only just in time.
    stages_published += work.stages;
    last_stages = work.stages;
    if (drawn_ahead) continue;
    const int lookahead =
        work.kind == WorkKind::kCombine ? min(params.lookahead, work.stages - 1) : params.lookahead;
    while (gpu::uniform(stages_published - shared.stages_loaded) > lookahead) __nanosleep(100);
    drawn = draw();
  }
}

template <class Tiles>
__device__ __forceinline__ void feed_operands(const MoeParams& params) {
  OperandStage stage(params.stages);
  bool all_up_finished = false;
  for_each_job([&](const Job& job, Cursor at) {
    if (kind_of(job) != WorkKind::kCombine) {
      // A down tile needs its pairs only to store, so they travel with its first stage.
      if (kind_of(job) == WorkKind::kDown)
        copy_words(job.pairs, params.sorted_pairs + job.work.first_row, job.work.rows);
      wait_for_hidden(params, job.work, all_up_finished);
      load_operands<Tiles>(params, job, stage);
    } else {
      load_partials(params, job, stage);
    }
    control().job_ring.release(at);
  });
  ptx::cp_async_wait_all();
}

template <class Tiles>
__device__ __forceinline__ void feed_scales(const MoeParams& params) {
  Cursor batch;
  bool all_up_finished = false;
  int free_slab = 0;
  for_each_job([&](const Job& job, Cursor at) {
    if (kind_of(job) != WorkKind::kCombine) {
      wait_for_hidden(params, job.work, all_up_finished);
      // Holding back a tile's scales holds back its stores.
      if (const int slab = gpu::uniform(job.work.slab); slab > free_slab) {
        free_slab = slab;
        gpu::wait_for(params.counters, params.schedule.ring_is_free(free_slab));
      }
      load_tile_scales<Tiles>(params, job, batch);
    }
    control().job_ring.release(at);
  });
  ptx::cp_async_wait_all();
}

// Publishing a job's stores means waiting until they have landed. This warp does so in the math warps' place,
// for all the jobs that are done by then at once, since under load the wait can outlast a job.
__device__ __forceinline__ void signal(const MoeParams& params) {
  Control& shared = control();
  for (Cursor at;;) {
    shared.job_ring.wait_full(at);
    if (kind_of(shared.jobs[at.slot]) == WorkKind::kStop) return;
    ptx::mbarrier_wait(&shared.job_done[at.slot], at.lap);
    int counter = -1;  // two lanes for each job
    int next_lane = 0;
    do {
      const Work& work = shared.jobs[at.slot].work;
      if (lane_index() == next_lane) counter = work.finished;
      if (lane_index() == next_lane + 1 && work.kind == WorkKind::kUp) counter = MoeSchedule::kAllUpCounter;
      shared.job_ring.release(at);
      at.advance(kJobs);
      next_lane += 2;
    } while (next_lane < 32 &&
             __all_sync(gpu::kWholeWarp, ptx::mbarrier_test_wait(&shared.job_done[at.slot], at.lap)));
    if (counter >= 0) ptx::red_release_increment(params.counters + counter);
  }
}

template <class Tiles>
__device__ __forceinline__ void run_tile(const MoeParams& params, const Job& job, bool up, int warp,
                                         Stage& stage) {
  const TileShape shape{.rows = gpu::uniform(job.work.rows),
                        .k_blocks = gpu::uniform(job.work.stages),
                        .token_scales = (up ? params.constant_token_scales : params.constant_hidden_scales)
                                            ? TokenScaling::kConstant
                                            : TokenScaling::kByBlock,
                        .block_end = kScaleBlock - (up ? params.gating.channels % kScaleBlock : 0)};
  Tiles::run(shape, warp, stage, [&](auto& tile) NG_INLINE {
    const bool borrows = up && hidden_needs_stage(tile);
    if (!borrows) leave_stage(tile, stage);
    if (Tiles::kRowBytes == kScaleBlock && params.scales_last)
      tile.transform([&](float sum, int row, int) { return sum * job.weight_scales[row]; });
    if (up)
      store_hidden({params.gating, params.hidden, job.work.first_row, shape.rows, job.work.column}, tile,
                   stage);
    if (borrows) leave_stage(tile, stage);
    if (!up) store_partials(params, job, shape.rows, tile);
  });
}

template <class Tiles>
__device__ __forceinline__ void compute(const MoeParams& params, int warp) {
  Stage stage(params.stages);
  for_each_job([&](const Job& job, Cursor at) NG_INLINE {
    const WorkKind kind = kind_of(job);
    if (kind != WorkKind::kCombine) {
      run_tile<Tiles>(params, job, kind == WorkKind::kUp, warp, stage);
    } else if (params.out.format == NG_FLOAT16) {
      combine<NG_FLOAT16>(params, job, warp, stage);
    } else {
      combine<NG_BFLOAT16>(params, job, warp, stage);
    }
    gpu::warp_arrive(&control().job_done[at.slot]);
  });
}

template <class Tiles>
__global__ void __launch_bounds__(kBlockThreads, 1) moe_kernel(const __grid_constant__ MoeParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int warp = gpu::warp_index();
  if (ptx::elect_sync()) {
    Control& shared = control();
    shared.stages_loaded = 0;
    shared.job_ring.init(warp, 32 + 1, 3);  // the signalling warp releases a job for the math warps too
    pipeline().stages.init(warp, kStageArrivals, kMathWarps);
    pipeline().scales.init(warp, gpu::kLanes, kMathWarps);
    if (warp < kJobs) ptx::mbarrier_init(&shared.job_done[warp], kMathWarps);
    ptx::fence_proxy_async();
  }
  if (warp == kOperandWarp && ptx::elect_sync()) {
    ptx::prefetch_tensormap(&params.gate_up_map);
    ptx::prefetch_tensormap(&params.down_map);
  }
  if (params.scales_last) fill_scales_with_ones<kBlockThreads>(params.stages);
  __syncthreads();

  if (warp < kMathWarps) {
    ptx::setmaxnreg_inc<232>();
    ptx::griddepcontrol_wait();
    compute<Tiles>(params, warp);
  } else {
    ptx::setmaxnreg_dec<40>();
    ptx::griddepcontrol_wait();
    if (warp == kScheduleWarp) {
      schedule_jobs(params);
    } else if (warp == kOperandWarp) {
      feed_operands<Tiles>(params);
    } else if (warp == kScaleWarp) {
      feed_scales<Tiles>(params);
    } else {
      signal(params);
    }
  }
}

}  // namespace ng::sm90
