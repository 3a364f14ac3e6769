// The whole layer after the sort, in one persistent kernel: up tiles, down tiles and the combine are tickets of
// one queue (plan/moe_schedule.hpp), so memory stays busy from one phase to the next.
//
// A block is eight math warps and four helpers. The lead turns tickets into jobs, which all the others follow.
#include "cuda/sm90/moe_kernel.hpp"

#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/combine.cuh"
#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/loaders.cuh"

namespace ng::sm90 {
namespace {

enum Warp { kLeadWarp = kMathWarps, kTokenWarp, kScaleWarp, kSignalWarp, kWarps };

// Calls handle(job, its cursor) for each job until the lead says stop.
template <class Handle>
__device__ __forceinline__ void for_each_job(Handle handle) {
  int n = 0;
  for (Cursor at;; at.advance(kJobs)) {
    control().job_ring.wait_full(at);
    const Job& job = control().jobs[at.slot];
    if (gpu::uniform(static_cast<int>(job.work.kind)) == static_cast<int>(WorkKind::kStop)) return;
    handle(job, at, n++ * 8 + (int)job.work.kind);
  }
}

__device__ __forceinline__ void lead(const MoeParams& params) {
  Control& shared = control();
  const MoeSchedule& schedule = params.schedule;
  const auto draw = [&] { return lane_index() == 0 ? atomicAdd(params.counters + MoeSchedule::kTicketCounter, 1) : 0; };
  NG_TRACE(params, lane_index() == 0, 0, 0);
  int drawn = draw();

  int* table = shared_expert_table(params);
  for (int i = lane_index(); i < 2 * (schedule.experts + 1); i += 32) {
    ptx::cp_async_4(ptx::shared_address(table + i), params.expert_table + i);
  }
  ptx::cp_async_wait_all();
  __syncwarp();

  Cursor stage;
  int n = 0;
  for (Cursor at;; at.advance(kJobs), n += 8) {
    const int ticket = gpu::uniform(drawn);
    NG_TRACE(params, lane_index() == 0, 1, n);
    const Work work = gpu::work_of(ticket, schedule, gpu::expert_table_at(table, schedule.experts));
    const bool product = work.kind <= WorkKind::kDown;
    Job& job = shared.jobs[at.slot];
    shared.job_ring.wait_empty(at);
    if (lane_index() == 0) job.work = work;
    for (int row = lane_index(); product && row < work.rows; row += 32) {
      ptx::cp_async_4(ptx::shared_address(job.pairs + row), params.sorted_pairs + work.first_row + row);
    }
    ptx::cp_async_mbarrier_arrive(&shared.job_ring.full[at.slot]);
    gpu::warp_arrive(&shared.job_ring.full[at.slot]);
    NG_TRACE(params, lane_index() == 0, 2, n + (int)work.kind);
    if (work.kind == WorkKind::kStop) return;

    // A ticket drawn early is one that an idle block cannot take, so draw only just in time.
    const int draw_at = max(work.k_begin, work.k_end - params.lookahead);
#pragma unroll 1
    for (int k_block = work.k_begin; k_block < draw_at; ++k_block) load_weight_block(params, work, k_block, stage);
    if (!product && work.slab == schedule.slabs - 1) ptx::mbarrier_wait(&shared.job_done[at.slot], at.lap);
    drawn = draw();
#pragma unroll 1
    for (int k_block = draw_at; k_block < work.k_end; ++k_block) load_weight_block(params, work, k_block, stage);
    NG_TRACE(params, lane_index() == 0, 3, n);
  }
}

__device__ __forceinline__ void feed_tokens(const MoeParams& params) {
  Cursor stage;
  bool all_up_finished = false;
  for_each_job([&](const Job& job, Cursor at, int n) {
    if (gpu::uniform(static_cast<int>(job.work.kind)) != static_cast<int>(WorkKind::kCombine)) {
      wait_for_hidden(params, job.work, all_up_finished);
      NG_TRACE(params, lane_index() == 0, 4, n);
      load_tokens(params, job, stage);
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
    if (gpu::uniform(static_cast<int>(job.work.kind)) != static_cast<int>(WorkKind::kCombine)) {
      wait_for_hidden(params, job.work, all_up_finished);
      // Holding back a tile's scales holds back its stores.
      if (const int slab = gpu::uniform(job.work.slab); slab > free_slab) {
        free_slab = slab;
        gpu::wait_for(params.counters, params.schedule.ring_is_free(free_slab));
      }
      load_scales(params, job, stage);
    }
    control().job_ring.release(at);
  });
}

// Publishing a job's stores means waiting until they have landed. This warp does so in the math warps' place.
__device__ __forceinline__ void signal(const MoeParams& params) {
  for_each_job([&](const Job& job, Cursor at, int n) {
    const int finished = job.work.finished;
    const bool up = job.work.kind == WorkKind::kUp;
    ptx::mbarrier_wait(&control().job_done[at.slot], at.lap);
    control().job_ring.release(at);
    if (lane_index() < (up ? 2 : 1)) {
      ptx::red_release_increment(params.counters + (lane_index() == 0 ? finished : MoeSchedule::kAllUpCounter));
    }
    NG_TRACE(params, lane_index() == 0, 8, n);
  });
}

// An up or down tile of kNarrowest to kWidth rows.
template <int kNarrowest, int kWidth>
__device__ __forceinline__ void run_tile(const MoeParams& params, const Job& job, WorkKind kind, int rows, int warp,
                                         Cursor& stage, int n) {
  const bool past_block = kind != WorkKind::kDown && params.intermediate_size % kScaleBlock + 16 * warp >= kScaleBlock;
  const MathPosition position{static_cast<uint32_t>(warp / 4 * 64 * kScaleBlock / 16),
                              {scale_row_offset(params, 0), scale_row_offset(params, past_block ? 2 : 1)}};
  Tile<kWidth> tile;
  multiply<kNarrowest>(params, tile, rows, gpu::uniform(job.work.k_end - job.work.k_begin), position, stage);
  NG_TRACE(params, threadIdx.x == 0, 6, n);

  if constexpr (kWidth == kSplitWidth) {
    if (kind == WorkKind::kUpPart) store_split_sums(params, job.work, tile);
    if (kind == WorkKind::kUp && params.schedule.splits > 1) add_split_sums(params, job.work, tile);
  }
  if (kind == WorkKind::kUp) store_hidden(params, job.work, rows, tile, stage_at(params, stage.slot));
  control().stage_ring.release(stage);
  stage.advance(params.stages);
  if (kind == WorkKind::kDown) store_partials(params, job, rows, tile);
}

__device__ __forceinline__ void compute(const MoeParams& params, int warp) {
  Cursor stage;
  for_each_job([&](const Job& job, Cursor at, int n) {
    const auto kind = static_cast<WorkKind>(gpu::uniform(static_cast<int>(job.work.kind)));
    const int rows = gpu::uniform(job.work.rows);
    NG_TRACE(params, threadIdx.x == 0, 5, n);
    if (kind == WorkKind::kCombine) {
      combine(params, job.work, warp);
    } else if (rows <= kSplitWidth) {
      run_tile<8, kSplitWidth>(params, job, kind, rows, warp, stage, n);
    } else if (rows <= 96) {
      run_tile<32, 96>(params, job, kind, rows, warp, stage, n);
    } else if (rows <= 128) {
      run_tile<112, 128>(params, job, kind, rows, warp, stage, n);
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
    compute(params, warp);
  } else {
    ptx::setmaxnreg_dec<40>();
    ptx::griddepcontrol_wait();
    if (warp == kLeadWarp) lead(params);
    else if (warp == kTokenWarp) feed_tokens(params);
    else if (warp == kScaleWarp) feed_scales(params);
    else signal(params);
  }
}

}  // namespace

void load_moe_kernel(int max_shared_bytes) { gpu::load_kernel(moe_kernel, max_shared_bytes); }

void launch_moe_kernel(const MoeParams& params, int blocks, void* stream) {
  const int bytes = shared_bytes(params.schedule.width, params.stages, params.schedule.experts);
  gpu::launch(moe_kernel, {static_cast<unsigned>(blocks), kWarps * 32, bytes}, stream, params);
}

}  // namespace ng::sm90
