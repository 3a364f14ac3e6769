// The whole layer after the sort, in one persistent kernel: up tiles, down tiles and the combine are tickets
// of one queue (plan/moe_schedule.hpp), so memory stays busy from one phase to the next. This file has its
// steps in order:
//
//   1. set-up
//   2. the scheduler warp   turns tickets into jobs
//   3. the operand warp     fills the stages with weights and gathered tokens, or with a combine's inputs
//   4. the scale warp       copies the scales that promotion uses
//   5. the consumer warps   multiply and run the epilogue, or combine
//   6. the signal warp      tells other CTAs that a job's stores have landed
#pragma once

#include "cuda/parts/counters.cuh"
#include "cuda/parts/group_table.cuh"
#include "cuda/sm90/epilogue/combine.cuh"
#include "cuda/sm90/epilogue/hidden.cuh"
#include "cuda/sm90/epilogue/late_scales.cuh"
#include "cuda/sm90/mainloop/choose.cuh"
#include "cuda/sm90/pipeline/jobs.cuh"
#include "cuda/sm90/pipeline/scales.cuh"

namespace ng::sm90::moe {

enum Warp { kSchedulerWarp = kConsumerWarps, kOperandWarp, kScaleWarp, kSignalWarp };

// A ticket, as the CTA's roles see it.
struct Job {
  Work work;
  union {
    struct {
      int pairs[kMaxTileM];  // of an up tile's rows, or the ranks of a down tile's
      LateWeightScales late_scales;
    };
    LivePairs live;  // of a combine
  };

  __device__ __forceinline__ WorkKind kind() const {
    return static_cast<WorkKind>(uniform(static_cast<int>(work.kind)));
  }
  __device__ __forceinline__ bool is_stop() const { return kind() == WorkKind::kStop; }
};

// In shared memory, after the pipeline's barriers.
struct Control {
  JobRing<Job, kMoeJobs> jobs;
  uint64_t job_done[kMoeJobs];  // the consumers have issued all of the job's stores
  GatheredTokens::Offsets row_offsets;
};
static_assert(kPipelineBytes + sizeof(Control) <= kMoeControlBytes);

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(shared_memory + kPipelineBytes);
}

__device__ __forceinline__ int* expert_table(const MoeParams& params) {
  return reinterpret_cast<int*>(shared_memory + params.stages.end);
}

__device__ __forceinline__ const gpu::Gemm& gemm_of(const MoeParams& params, const Work& work) {
  const bool down = uniform(work.kind == WorkKind::kDown) != 0;
  if (uniform(work.expert) == params.shared_id) return down ? params.shared_down : params.shared_up;
  return down ? params.down : params.up;
}

// Of the job in a slot of the ring.
__device__ __forceinline__ float* bias_of(const MoeParams& params, int slot) {
  return reinterpret_cast<float*>(shared_memory + params.first_bias) + slot * kMaxTileN;
}

// A down tile reads consecutive rows of the hidden activations; an up tile gathers its pairs' tokens.
struct SourceRow {
  const MoeParams& params;
  const Job& job;

  __device__ __forceinline__ int operator()(int row) const {
    return job.work.kind == WorkKind::kDown ? job.work.first_row + row
                                            : params.pairs_in_token_row.quotient(job.pairs[row]);
  }
};

// Asynchronously, from global to shared memory: every kStep-th word.
template <int kStep = 1>
__device__ __forceinline__ void copy_words(const int* to, const int* from, int count) {
#pragma unroll 1
  for (int i = lane_index(); i < count; i += gpu::kLanes)
    ptx::cp_async_4(ptx::shared_address(to) + 4 * i, from + kStep * i);
}

// ---- 1. Set-up

__device__ __forceinline__ void set_up(const MoeParams& params, int warp) {
  if (ptx::elect_sync()) {
    pipeline().stages_loaded = 0;
    // The signal warp releases a job for the consumers too.
    control().jobs.barriers.init<kCtaWarps>(warp, gpu::kLanes + 1, 3);
    pipeline().stages.init<kCtaWarps>(warp, GatheredTokens::kStageArrivals, kConsumerWarps);
    pipeline().scales.init<kCtaWarps>(warp, gpu::kLanes, kConsumerWarps);
    if (warp < kMoeJobs) ptx::mbarrier_init(&control().job_done[warp], kConsumerWarps);
    ptx::fence_proxy_async();
  }
  if (warp == kOperandWarp && ptx::elect_sync()) {
    ptx::prefetch_tensormap(&params.maps.gate_up);
    ptx::prefetch_tensormap(&params.maps.down);
  }
  if (params.up.epilogue.late_weight_scales) fill_scales_with_ones<kCtaThreads>(params.stages);
  __syncthreads();
}

// ---- 2. The scheduler

__device__ __forceinline__ void copy_live_pairs(LivePairs& to, const LivePairs& from) {
#pragma unroll
  for (int first = 0; first < sizeof(LivePairs); first += 16 * gpu::kLanes) {
    if (const int own = first + 16 * lane_index(); own < sizeof(LivePairs))
      ptx::cp_async_16(ptx::shared_address(&to) + own, reinterpret_cast<const uint8_t*>(&from) + own);
  }
}

template <class Config>
__device__ __forceinline__ void schedule_jobs(const MoeParams& params) {
  const int expert_count = params.schedule.experts;
  Tickets tickets(params.counters + MoeSchedule::kTicketCounter);
  tickets.draw();
  copy_words(expert_table(params), params.expert_table, 2 * (expert_count + 1));
  ptx::cp_async_wait_all();
  __syncwarp();

  const GroupTable experts = gpu::group_table_at(expert_table(params), expert_count);
  const bool is_sparse = uniform(experts.row_begin[expert_count]) <= params.most_sparse_pairs;
  const gpu::GroupFinder finder{experts, expert_count};
  JobCursor at(control().jobs);
  for (int ticket = tickets.take();;) {
    // Two copies of the code: choosing between the schedules' addresses would make every field a slow load.
    const Work work = is_sparse ? params.sparse_schedule.work(ticket, experts, finder)
                                : params.schedule.work(ticket, experts, finder);
    Job& job = at.acquire();
    if (lane_index() == 0) job.work = work;
    if (work.kind == WorkKind::kUp)
      copy_words<2>(job.pairs, &params.sorted_pairs[work.first_row].pair, work.rows);
    if (work.kind == WorkKind::kCombine) {
      copy_live_pairs(job.live, params.live_pairs[work.expert]);
    } else if (params.has_late_step && work.kind != WorkKind::kStop) {
      const gpu::Gemm& gemm = gemm_of(params, work);
      const auto rows = WeightRows::of<Config>(gemm, work.expert, work.n_tile);
      if (has_late_scales<Config>(gemm)) job.late_scales.load<Config>(gemm, rows);
      if (gemm.epilogue.bias != nullptr)
        copy_bias<kMaxTileN, 8>(bias_of(params, at.slot), gemm.epilogue, rows);
    }
    ptx::cp_async_mbarrier_arrive(at.full());
    at.publish();
    if (work.kind == WorkKind::kStop) return;
    // A combine may have to wait for its slab, so the next ticket is not drawn before it has begun.
    const int stages = work.n_tiles * work.stages;
    const int due = work.kind == WorkKind::kCombine ? min(params.lookahead, stages - 1) : params.lookahead;
    ticket = tickets.next(stages, due, params.lookahead);
  }
}

// ---- 3. The operand warp

// Waits for a down tile's hidden activations. Once every up tile is known to be finished, that costs nothing.
__device__ __forceinline__ void wait_for_hidden(const MoeParams& params, const Work& work,
                                                bool& all_up_finished) {
  if (all_up_finished || !uniform(work.kind == WorkKind::kDown)) return;
  const MoeSchedule& schedule = params.schedule;
  const int m_tiles =
      gpu::group_table_at(expert_table(params), schedule.experts).tile_begin[schedule.experts];
  const Condition all_up{MoeSchedule::kAllUpCounter, schedule.up_tickets(m_tiles)};
  const Condition condition = lane_index() == 0 ? all_up : work.input;
  const unsigned holds = __ballot_sync(
      gpu::kWholeWarp, ptx::ld_acquire(params.counters + condition.counter) >= condition.target);
  all_up_finished = (holds & 1) != 0;
  if (holds == 0) gpu::wait_for(params.counters, work.input);
  __syncwarp();
}

template <class Config>
__device__ __forceinline__ void load_tiles(const MoeParams& params, const Job& job, ProducerStage& stage) {
  const Work& work = job.work;
  const bool down = job.kind() == WorkKind::kDown;
  const int expert = uniform(work.expert);
  const bool shared = expert == params.shared_id;
  const gpu::WeightMaps& maps = shared ? params.shared_maps : params.maps;
  WeightLoader<Config> weights{.map = down ? &maps.down : &maps.gate_up,
                               .rows = WeightRows::of<Config>(down ? params.down : params.up,
                                                              shared ? 0 : expert, uniform(work.n_tile)),
                               .bytes = WeightLoader<Config>::kBytes,
                               .by_runs = true,
                               .must_last = uniform(work.shares_weights) != 0,
                               .straddles = down ? params.down_straddles : params.up_straddles};
  const Pace pace{.first = 0, .end = uniform(work.stages), .burst = params.burst};
  const auto load_with = [&](const auto& tokens) NG_INLINE {
#pragma unroll 1
    for (int left = uniform(work.n_tiles); left > 0; --left, weights.rows.next_tile())
      load_operands(stage, weights, tokens, pace);
  };
  const int rows = uniform(work.rows);
  if (!down || rows <= kSmallTileM) {
    return load_with(GatheredTokens(down ? params.up.epilogue.hidden : params.tokens, rows,
                                    SourceRow{params, job}, control().row_offsets));
  }
  // The box may run on into another tile's rows, finished or not.
  ptx::fence_proxy_async_global();
  const bool tallest = rows > kFullTileM;
  load_with(TmaAmongGathered{{.map = tallest ? &params.tallest_hidden_map : &params.full_hidden_map,
                              .first_row = uniform(work.first_row),
                              .exist = true,
                              .box_rows = tallest ? params.tile_m : min(params.tile_m, kFullTileM)}});
}

template <class Config>
__device__ __forceinline__ void produce_operands(const MoeParams& params) {
  ProducerStage stage(params.stages);
  bool all_up_finished = false;
  for (JobCursor at(control().jobs); at.wait(); at.release()) {
    const Job& job = at.job();
    if (job.kind() == WorkKind::kCombine) {
      gpu::wait_for(params.counters, job.work.input);
      ptx::fence_proxy_async_global();
#pragma unroll 1
      for (int tile = 0; tile < uniform(job.work.n_tiles); ++tile)
        load_expert_outputs(params, job.work, tile, job.live, stage);
      continue;
    }
    // A down tile needs its ranks only to store, so they travel with its first stage.
    if (job.kind() == WorkKind::kDown)
      copy_words<2>(job.pairs, &params.sorted_pairs[job.work.first_row].rank, job.work.rows);
    wait_for_hidden(params, job.work, all_up_finished);
    load_tiles<Config>(params, job, stage);
  }
  ptx::cp_async_wait_all();
}

// ---- 4. The scale warp

template <class Config>
__device__ __forceinline__ void produce_scales(const MoeParams& params) {
  Cursor batch;
  bool all_up_finished = false;
  int free_slab = 0;
  for (JobCursor at(control().jobs); at.wait(); at.release()) {
    const Job& job = at.job();
    const Work& work = job.work;
    if (job.kind() == WorkKind::kCombine) continue;
    if (!Config::kWeightOnly) wait_for_hidden(params, work, all_up_finished);  // for their scales
    // Holding back a tile's scales holds back its stores.
    if (const int slab = uniform(work.slab); slab > free_slab) {
      free_slab = slab;
      gpu::wait_for(params.counters, work.room);
    }
    const gpu::Gemm& gemm = gemm_of(params, work);
    const int k_tiles = uniform(work.stages);
    ScaleSpan span{WeightRows::of<Config>(gemm, uniform(work.expert), uniform(work.n_tile)), 0, work.rows, 0,
                   k_tiles};
#pragma unroll 1
    for (int left = uniform(work.n_tiles); left > 0; --left, span.weight_rows.next_tile())
      load_scales(params.stages, batch, k_tiles,
                  ScaleCopierOf<Config, SourceRow>(gemm, span, SourceRow{params, job}));
  }
  ptx::cp_async_wait_all();
}

// ---- 5. The consumers

// Of one up or down job.
template <class Config>
struct Consumer {
  const MoeParams& params;
  const Job& job;
  Stage& stage;
  bool up;
  int& done;  // N tiles
  int rows = uniform(job.work.rows);

  // The next N tile, or with group scales all that are left: finding a row's scales is slow.
  __device__ __forceinline__ void run(int warp) {
    const bool constant_scales = up ? params.constant_token_scales : params.constant_hidden_scales;
    const TileShape shape{.rows = rows,
                          .k_tiles = uniform(job.work.stages),
                          .token_scales = constant_scales ? TokenScaling::kConstant : TokenScaling::kByKTile,
                          .block_end = up ? params.up.epilogue.block_end() : kScaleBlock,
                          .row_scales = RowScales::of<Config>(gemm_of(params, job.work), job.work.expert,
                                                              job.work.n_tile, 0, stage.layout, warp),
                          .row_zeros = RowScales::of<Config, true>(gemm_of(params, job.work), job.work.expert,
                                                                   job.work.n_tile, 0, stage.layout, warp)};
    const int end = Config::kGroupScaled ? uniform(job.work.n_tiles) : 0;
#pragma unroll 1
    do run_tile<Config>(shape, warp, stage, *this);
    while (++done < end && Config::kGroupScaled);
  }

  // The epilogue.
  template <class Tile>
  __device__ __forceinline__ void finish(Tile& tile) {
    const gpu::Epilogue& epilogue = params.up.epilogue;
    const bool borrows_stage = up && hidden_needs_stage(tile);
    if (!borrows_stage) leave_stage(tile, stage);
    // Beside FP8 tokens, down's scales are late if up's are.
    if (has_late_scales<Config>(up || !Config::kWeightOnly ? params.up : params.down))
      job.late_scales.apply(tile);
    if ((up ? epilogue.bias : params.down.epilogue.bias) != nullptr) {
      const float* bias = bias_of(params, static_cast<int>(&job - control().jobs.jobs));
      transform(tile, [&](float sum, int n, int) { return sum + bias[n]; });
    }
    if (up)
      store_hidden<Config>({epilogue, job.work.expert, job.work.first_row, rows, job.work.n_tile}, tile,
                           stage);
    if (borrows_stage) leave_stage(tile, stage);
    if (!up) store_expert_outputs(params, expert_outputs_at(params, job.work, done), job.pairs, rows, tile);
  }
};

template <class Config>
__device__ __forceinline__ void consume(const MoeParams& params, int warp) {
  Stage stage(params.stages);
  // One loop for jobs and their N tiles: FP8's tiles leave no register for what an inner one would keep.
  int done = 0;
  for (JobCursor at(control().jobs); at.wait();) {
    const Job& job = at.job();
    const WorkKind kind = job.kind();
    if (Config::kMma != Config::Down::kMma && kind == WorkKind::kDown) {
      Consumer<typename Config::Down>{params, job, stage, false, done}.run(warp);
    } else if (kind != WorkKind::kCombine) {
      Consumer<Config>{params, job, stage, kind == WorkKind::kUp, done}.run(warp);
    } else {
      combine(params, job.work, done++, job.live, warp, stage);
    }
    if (done < uniform(job.work.n_tiles)) continue;
    done = 0;
    gpu::warp_arrive(&control().job_done[at.slot]);
    at.advance();
  }
}

// ---- 6. The signal warp. Publishing a job's stores means waiting until they have landed. It does so in the
// consumers' place, for all the jobs that are done by then at once, since under load the wait can outlast a
// job.

// Until the CTA has its first job, this warp keeps memory busy. It asks for less than memory can serve, or
// the kernels that are still routing would queue behind it.
__device__ __forceinline__ void prefetch_first_experts(const MoeParams& params) {
  constexpr int kPiece = 2048, kPieceCycles = 190;
  const auto now = [] { return static_cast<unsigned>(uniform(clock())); };
  unsigned turn_began = now();
#pragma unroll 1
  for (int at = blockIdx.x * kPiece; at + kPiece <= params.first_weights.bytes; at += gridDim.x * kPiece) {
    if (uniform(ptx::mbarrier_test_wait(&control().jobs.barriers.full[0], 0))) return;
    if (ptx::elect_sync()) ptx::cp_async_bulk_prefetch_l2(params.first_weights.data + at, kPiece);
    while (now() - turn_began < kPieceCycles) continue;
    turn_began += kPieceCycles;
  }
}

__device__ __forceinline__ void signal(const MoeParams& params) {
  uint64_t* job_done = control().job_done;
  for (JobCursor at(control().jobs); at.wait();) {
    ptx::mbarrier_wait(&job_done[at.slot], at.lap);
    int counter = -1;  // two lanes for each job
    int next_lane = 0;
    do {
      const Work& work = at.job().work;
      if (lane_index() == next_lane) counter = work.finished;
      if (lane_index() == next_lane + 1 && work.kind == WorkKind::kUp) counter = MoeSchedule::kAllUpCounter;
      at.release();
      next_lane += 2;
    } while (next_lane < gpu::kLanes &&
             __all_sync(gpu::kWholeWarp, ptx::mbarrier_test_wait(&job_done[at.slot], at.lap)));
    if (counter >= 0) ptx::red_release_increment(params.counters + counter);
  }
}

template <class Config>
__global__ void __launch_bounds__(kCtaThreads, 1) kernel(const __grid_constant__ MoeParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int warp = gpu::warp_index();
  set_up(params, warp);
  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<232>();
    ptx::griddepcontrol_wait();
    consume<Config>(params, warp);
  } else {
    ptx::setmaxnreg_dec<40>();
    // The signal warp writes only after a job, which follows the scheduler's wait.
    if (warp != kSignalWarp) ptx::griddepcontrol_wait();
    if (warp == kSchedulerWarp) {
      schedule_jobs<Config>(params);
    } else if (warp == kOperandWarp) {
      produce_operands<Config>(params);
    } else if (warp == kScaleWarp) {
      produce_scales<Config>(params);
    } else {
      prefetch_first_experts(params);
      signal(params);
    }
  }
}

}  // namespace ng::sm90::moe
