// The whole layer after the sort, in one persistent kernel: up tiles, down tiles and the combine are tickets
// of one queue (plan/moe_schedule.hpp), so memory stays busy from one phase to the next.
//
// A block is eight math warps and four helpers. The lead turns tickets into jobs, which all the others
// follow.
#include "cuda/sm90/moe_kernel.hpp"

#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/combine.cuh"
#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/full_tile.cuh"
#include "cuda/sm90/loaders.cuh"

namespace ng::sm90 {
namespace {

enum Warp { kLeadWarp = kMathWarps, kTokenWarp, kScaleWarp, kSignalWarp, kWarps };

__device__ __forceinline__ WorkKind kind_of(const Job& job) {
  return static_cast<WorkKind>(gpu::uniform(static_cast<int>(job.work.kind)));
}

// Calls handle(job, its cursor) for each job until the lead says stop.
template <class Handle>
__device__ __forceinline__ void for_each_job(Handle handle) {
  int n = 0;
  for (Cursor at;; at.advance(kJobs)) {
    control().job_ring.wait_full(at);
    const Job& job = control().jobs[at.slot];
    if (kind_of(job) == WorkKind::kStop) return;
    handle(job, at, n++ * 8 + (int)job.work.kind);
  }
}

__device__ __forceinline__ void lead(const MoeParams& params) {
  Control& shared = control();
  const MoeSchedule& schedule = params.schedule;
  const auto draw = [&] {
    return lane_index() == 0 ? atomicAdd(params.counters + MoeSchedule::kTicketCounter, 1) : 0;
  };
  NG_TRACE(params, lane_index() == 0, 0, 0);
  int drawn = draw();

  int* table = shared_expert_table(params);
  copy_words(table, params.expert_table, 2 * (schedule.experts + 1));
  ptx::cp_async_wait_all();
  __syncwarp();

  int stages_published = 0;
  int n = 0;
  for (Cursor at;; at.advance(kJobs), n += 8) {
    const int ticket = gpu::uniform(drawn);
    NG_TRACE(params, lane_index() == 0, 1, n);
    const Work work = gpu::work_of(ticket, schedule, gpu::expert_table_at(table, schedule.experts));
    Job& job = shared.jobs[at.slot];
    shared.job_ring.wait_empty(at);
    if (lane_index() == 0) job.work = work;
    if (work.kind == WorkKind::kUp) copy_words(job.pairs, params.sorted_pairs + work.first_row, work.rows);
    if (work.kind == WorkKind::kCombine) {
      copy_words(job.router_weights, params.pair_weights + work.first_row * params.top_k.count,
                 work.rows * params.top_k.count);
    }
    ptx::cp_async_mbarrier_arrive(&shared.job_ring.full[at.slot]);
    gpu::warp_arrive(&shared.job_ring.full[at.slot]);
    NG_TRACE(params, lane_index() == 0, 2, n + (int)work.kind);
#ifdef NG_TRACING
    if (params.trace && lane_index() == 0)
      params.trace[(blockIdx.x * 16 + 12) * 512 + min(n / 8, 511)] = clock64() << 3;
#endif
    if (work.kind == WorkKind::kStop) return;

    // A ticket drawn early is one that an idle block cannot take, so draw only just in time.
    stages_published += work.stages;
    const int lookahead = work.kind == WorkKind::kCombine ? params.combine_lookahead : params.lookahead;
    while (gpu::uniform(stages_published - shared.stages_loaded) > lookahead) __nanosleep(100);
    drawn = draw();
    NG_TRACE(params, lane_index() == 0, 3, n);
  }
}

__device__ __forceinline__ void feed_tokens(const MoeParams& params) {
  OperandCursor stage;
  bool all_up_finished = false;
  for_each_job([&](const Job& job, Cursor at, int n) {
    if (kind_of(job) != WorkKind::kCombine) {
      // A down tile needs its pairs only to store, so they travel with its first stage.
      if (kind_of(job) == WorkKind::kDown)
        copy_words(job.pairs, params.sorted_pairs + job.work.first_row, job.work.rows);
      wait_for_hidden(params, job.work, all_up_finished);
      NG_TRACE(params, lane_index() == 0, 4, n);
      load_operands(params, job, stage);
    } else {
      load_partials(params, job, stage);
    }
    control().job_ring.release(at);
  });
  ptx::cp_async_wait_all();
}

__device__ __forceinline__ void feed_scales(const MoeParams& params) {
  Cursor stage;
  bool all_up_finished = false;
  int free_slab = 0;
  for_each_job([&](const Job& job, Cursor at, int n) {
    if (kind_of(job) != WorkKind::kCombine) {
      wait_for_hidden(params, job.work, all_up_finished);
      // Holding back a tile's scales holds back its stores.
      if (const int slab = gpu::uniform(job.work.slab); slab > free_slab) {
        free_slab = slab;
        gpu::wait_for(params.counters, params.schedule.ring_is_free(free_slab));
      }
      load_scales(params, job, stage);
    } else {
      for (int left = gpu::uniform(job.work.stages); left > 0; --left) pass_stage(params, stage);
    }
    control().job_ring.release(at);
  });
}

// Publishing a job's stores means waiting until they have landed. This warp does so in the math warps' place,
// for all the jobs that are done by then at once, since under load the wait can outlast a job.
__device__ __forceinline__ void signal(const MoeParams& params) {
  Control& shared = control();
  int n = 0;
  for (Cursor at;;) {
    shared.job_ring.wait_full(at);
    if (kind_of(shared.jobs[at.slot]) == WorkKind::kStop) return;
    ptx::mbarrier_wait(&shared.job_done[at.slot], at.lap);
    int counter = -1;
    int lane = lane_index();
    const int n0 = n;
    do {
      const Work& work = shared.jobs[at.slot].work;
      if (lane == 0) counter = work.finished;
      if (lane == 1 && work.kind == WorkKind::kUp) counter = MoeSchedule::kAllUpCounter;
      shared.job_ring.release(at);
      at.advance(kJobs);
      lane -= 2;
      ++n;
    } while (__all_sync(gpu::kWholeWarp, lane_index() - lane < 32 &&
                                             ptx::mbarrier_test_wait(&shared.job_done[at.slot], at.lap)));
    if (counter >= 0) ptx::red_release_increment(params.counters + counter);
    NG_TRACE(params, lane_index() < n - n0, 8, (n0 + lane_index()) * 8);
  }
}

// An up or down tile of kNarrowest to kWidth rows.
template <int kNarrowest, int kWidth>
__device__ __forceinline__ void run_tile(const MoeParams& params, const Job& job, WorkKind kind, int rows,
                                         int warp, Cursor& stage, int n) {
  const bool past_block =
      kind != WorkKind::kDown && params.intermediate_size % kScaleBlock + 16 * warp >= kScaleBlock;
  const MathPosition position{static_cast<uint32_t>(warp / 4 * 64 * kScaleBlock / 16),
                              {scale_row_offset(params, 0), scale_row_offset(params, past_block ? 2 : 1)}};
#ifdef NG_TRACING
  control().stage_ring.wait_full(stage);
  NG_TRACE(params, threadIdx.x == 0, 10, n);
#endif
  Tile<kWidth> tile;
  multiply<kNarrowest>(params, tile, rows, gpu::uniform(job.work.stages), position, stage);
  NG_TRACE(params, threadIdx.x == 0, 6, n);

  if (kind == WorkKind::kUp) store_hidden(params, job.work, rows, tile, stage_at(params, stage.slot));
  control().stage_ring.release(stage);
  stage.advance(params.stages);
  if (kind == WorkKind::kDown) store_partials(params, job, rows, tile);
}

__device__ __forceinline__ void compute(const MoeParams& params, int warp) {
  Cursor stage;
  for_each_job([&](const Job& job, Cursor at, int n) {
    const WorkKind kind = kind_of(job);
    const int rows = gpu::uniform(job.work.rows);
    NG_TRACE(params, threadIdx.x == 0, 5, n);
    if (kind == WorkKind::kCombine) {
      if (params.out.format == NG_FLOAT16)
        combine<NG_FLOAT16>(params, job, rows, warp, stage, n);
      else
        combine<NG_BFLOAT16>(params, job, rows, warp, stage, n);
    } else if (rows <= kRowStep) {
      run_tile<8, kRowStep>(params, job, kind, rows, warp, stage, n);
    } else if (rows <= kNarrowWidth) {
      run_tile<32, kNarrowWidth>(params, job, kind, rows, warp, stage, n);
    } else if (rows <= kFullRows &&
               (kind == WorkKind::kDown || params.intermediate_size % kScaleBlock == 0)) {
      run_full_tile(params, job, kind, warp, stage, n);
    } else {
      run_tile<kMaxWidth, kMaxWidth>(params, job, kind, rows, warp, stage, n);
    }
    gpu::warp_arrive(&control().job_done[at.slot]);
    NG_TRACE(params, threadIdx.x == 0, 7, n);
  });
}

__global__ void __launch_bounds__(kWarps * 32, 1) moe_kernel(const __grid_constant__ MoeParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int warp = gpu::warp_index();
  if (threadIdx.x == 0) {
    Control& shared = control();
    shared.stages_loaded = 0;
    shared.job_ring.init(32 + 1, 3);  // the signalling warp releases a job for the math warps too
    shared.stage_ring.init(kStageArrivals, kMathWarps);
    for (uint64_t& done : shared.job_done) ptx::mbarrier_init(&done, kMathWarps);
    ptx::fence_proxy_async();
    ptx::prefetch_tensormap(&params.gate_up_map);
    ptx::prefetch_tensormap(&params.down_map);
    NG_TRACE(params, true, 9, 0);
  }
  __syncthreads();

  if (warp < kMathWarps) {
    ptx::setmaxnreg_inc<232>();
    ptx::griddepcontrol_wait();
    if (NG_SKIP(1024) && warp >= 4) {
      control().stage_ring.wait_full(Cursor{2, 0});
      __nanosleep(500);
    }
    compute(params, warp);
  } else {
    ptx::setmaxnreg_dec<40>();
    ptx::griddepcontrol_wait();
    if (warp == kLeadWarp)
      lead(params);
    else if (warp == kTokenWarp)
      feed_tokens(params);
    else if (warp == kScaleWarp)
      feed_scales(params);
    else
      signal(params);
  }
}

}  // namespace

void load_moe_kernel(int max_shared_bytes) { gpu::load_kernel(moe_kernel, max_shared_bytes); }

void launch_moe_kernel(const MoeParams& params, int blocks, void* stream) {
  const int bytes = shared_bytes(params.schedule.width, params.stages, params.schedule.experts);
  gpu::launch(moe_kernel, {static_cast<unsigned>(blocks), kWarps * 32, bytes}, stream, params);
}

}  // namespace ng::sm90
