// Dense, grouped and masked GEMMs, and the gated first half of a masked layer. The kernel is persistent: a
// CTA takes tile after tile, and waits for no CTA outside its cluster. This file has its steps in order:
//
//   1. set-up
//   2. the scheduler warp   finds the CTA's tiles, and loads their late scales
//   3. the operand warp     fills the stages by TMA
//   4. the scale warp       copies the scales that promotion uses
//   5. the consumer warps   multiply, and run the epilogue
//   6. the store warp       sends full tiles out by TMA
//
// Only the producer warps make the PDL dependency wait, before their first load. The consumers' stores follow
// from those loads.
#pragma once

#include "cuda/parts/gemm_tiles.cuh"
#include "cuda/sm90/epilogue/hidden.cuh"
#include "cuda/sm90/epilogue/late_scales.cuh"
#include "cuda/sm90/epilogue/output.cuh"
#include "cuda/sm90/epilogue/split_k.cuh"
#include "cuda/sm90/epilogue/staged_output.cuh"
#include "cuda/sm90/epilogue/tma_output.cuh"
#include "cuda/sm90/mainloop/choose.cuh"
#include "cuda/sm90/pipeline/jobs.cuh"
#include "cuda/sm90/pipeline/scales.cuh"

namespace ng::sm90::gemm {

enum Warp { kOperandWarp = kConsumerWarps, kScaleWarp, kStoreWarp, kSchedulerWarp };

// A tile, as the scheduler hands it to the other roles.
struct alignas(16) Job : TileRows {
  int group;
  bool weights_must_last;  // in L2
  bool last;               // of the CTA; with tickets, only a guess

  __device__ __forceinline__ bool is_stop() const { return uniform(token_group) < 0; }

  __device__ __forceinline__ Job in_uniform_registers() const {
    return {{uniform(first_row), uniform(rows), uniform(n_tile), uniform(token_group)},
            uniform(group),
            uniform(weights_must_last) != 0,
            uniform(last) != 0};
  }
};

inline constexpr int kJobs = 4;

// In shared memory, after the pipeline's barriers.
struct Control {
  JobRing<Job, kJobs> jobs;
  gpu::Ring<kLateSlots> late_scales;
  gpu::Ring<1> output;                     // a tile that is on its way out
  uint64_t parts_arrived[kConsumerWarps];  // from the CTAs that have the rest of K
};
static_assert(kPipelineBytes + sizeof(Control) <= kGemmControlBytes);

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(shared_memory + kPipelineBytes);
}

template <class Config>
__device__ __forceinline__ LateScales& late_scales_at(const GemmParams& params, Cursor at) {
  return *reinterpret_cast<LateScales*>(shared_memory + params.layout.first_late_scales +
                                        at.slot * late_bytes(Config::kMostRows));
}

// Constants where K is never split: the largest kernels have no registers for more.
template <class Config>
__device__ __forceinline__ KRange own_k_range(const GemmParams& params) {
  if (Config::has(kSplitK)) return params.schedule.k_range(blockIdx.x);
  return {.part = 0, .first = 0, .count = params.schedule.k_tiles};
}

// ---- 1. Set-up. One warp alone runs slowly, and each line of the parameters misses the cache at first, so
// the warps prepare different things at once: all of it delays the first load.

// By the consumers.
__device__ __forceinline__ void init_shared_memory(const GemmParams& params, int warp) {
  Control& shared = control();
  if (warp < 3 && ptx::elect_sync()) {
    if (warp == 0) {
      pipeline().stages.init_alone(TmaTokens::kStageArrivals, kConsumerWarps * params.schedule.multicast);
    } else if (warp == 1) {
      const int readers =
          kConsumerWarps + 1 + (params.loads_scales ? 1 : 0) + (params.has_store_warp ? 1 : 0);
      shared.jobs.barriers.init_alone(1, readers);
      pipeline().stages_loaded = 0;
    } else {
      pipeline().scales.init_alone(gpu::kLanes, kConsumerWarps);
      shared.late_scales.init_alone(gpu::kLanes + 1, kConsumerWarps);
      shared.output.init_alone(kConsumerWarps, 1);
#pragma unroll
      for (uint64_t& arrived : shared.parts_arrived) ptx::mbarrier_init(&arrived, 1);
    }
    ptx::fence_mbarrier_init();
  }
  if (params.has_late_step && params.loads_scales)
    fill_scales_with_ones<kConsumerThreads>(params.layout.stages);
}

// By the store warp.
__device__ __forceinline__ void prefetch_maps(const GemmParams& params) {
  if (!ptx::elect_sync()) return;
#pragma unroll 1
  for (int i = 0; i < params.weight_boxes.count; ++i) ptx::prefetch_tensormap(&params.weight_maps[i]);
#pragma unroll 1
  for (int i = 0; i < params.token_boxes.count; ++i) ptx::prefetch_tensormap(&params.token_maps[i]);
}

// Every warp calls this once, before it touches shared memory.
__device__ __forceinline__ void wait_for_setup(const GemmParams& params) {
  __syncwarp();
  ptx::barrier_sync(2, kCtaThreads);
  if (params.schedule.multicast > 1) ptx::cluster_sync();
}

// By the consumers, before the dependency wait: memory need not idle while the previous kernel finishes.
// Dense GEMMs only.
template <class Config>
__device__ __forceinline__ void prefetch_weights(const GemmParams& params) {
  constexpr int kLine = 128, kLanesInRow = kConsumerThreads / kHalfN;
  const GemmSchedule& schedule = params.schedule;
  const KRange range = own_k_range<Config>(params);
  const int first_row = schedule.dense_tile(schedule.first_tile(blockIdx.x)).n_tile * Config::kTileN;
  const int bytes =
      min(params.prefetch, range.count - (params.gemm.k % kTileK != 0 ? 1 : 0)) * Config::kRowBytes;
#pragma unroll 1
  for (int row = first_row + threadIdx.x / kLanesInRow; row < min(first_row + Config::kTileN, params.gemm.n);
       row += kHalfN) {
    if (!Config::kWeightOnly || params.gemm.weight_scales.data != nullptr)
      ptx::prefetch_l2(params.gemm.weight_scales.address(
          0, row, range.first * ScaleBytes<Config>::scales_in_k_tile(params.gemm)));
    const uint8_t* start =
        params.weight_data + row * params.weight_row_bytes + range.first * Config::kRowBytes;
#pragma unroll 1
    for (int at = threadIdx.x % kLanesInRow * kLine; at < bytes; at += kLanesInRow * kLine)
      ptx::prefetch_l2(start + at);
  }
}

// ---- 2. The scheduler. Equal tiles are dealt out in turn. Those of groups differ in cost, so CTAs would
// drift apart, finish unevenly and stop sharing weights in L2: they draw tickets instead.

__device__ __forceinline__ Job dense_job(const GemmSchedule& schedule, int index) {
  const TilePlace tile = schedule.dense_tile(index);
  const bool one_fetch = schedule.padded_m_tiles == 2 && schedule.multicast == 2;  // serves both M tiles
  return {{tile.first_row, tile.rows, tile.n_tile, 0},
          0,
          tile.shares_weights && !one_fetch,
          index + schedule.wave >= schedule.dense_tiles()};
}

// Its group is -1 for a band that has none.
__device__ __forceinline__ Job grouped_job(const GemmParams& params, const GroupTable& table, int index,
                                           int tiles) {
  const GemmSchedule& schedule = params.schedule;
  const TilePlace tile = gpu::gemm_tile(schedule, params.grouping, params.groups, table, index);
  // Whether tokens and outputs are enough traffic to push evict-first weights out of L2.
  const bool crowded =
      params.grouping == Grouping::kBands || table.row_begin[schedule.groups] - table.row_begin[0] >
                                                 3 * kStepM / 2 * int64_t{table.tile_begin[schedule.groups]};
  return {{tile.first_row, tile.rows, tile.n_tile, params.grouping == Grouping::kCounts ? tile.group : 0},
          tile.group,
          tile.shares_weights || crowded,
          index + schedule.wave >= tiles};
}

__device__ __forceinline__ void publish(JobCursor<Job, kJobs>& at, const Job& job) {
  Job& slot = at.acquire();
  if (lane_index() == 0) slot = job;
  at.publish();
}

template <class Config>
__device__ __forceinline__ void produce_late_scales(const GemmParams& params, const Job& job, Cursor& at) {
  auto& ring = control().late_scales;
  const auto rows = WeightRows::of<Config>(params.gemm, job.group, job.n_tile);
  ring.wait_empty(at);
  ptx::griddepcontrol_wait();
  late_scales_at<Config>(params, at).template load<Config>(params.gemm, rows, job);
  ptx::cp_async_mbarrier_arrive(&ring.full[at.slot]);
  gpu::warp_arrive(&ring.full[at.slot]);
  at.advance(kLateSlots);
}

template <class Config>
__device__ __forceinline__ void schedule_tiles(const GemmParams& params) {
  const GemmSchedule& schedule = params.schedule;
  const bool dense = params.grouping == Grouping::kNone;
  wait_for_setup(params);
  if (!dense) ptx::griddepcontrol_wait();
  int* table_memory = reinterpret_cast<int*>(shared_memory + params.layout.group_table);
  const GroupTable table = gpu::group_table_at(table_memory, schedule.groups);
  int tiles = schedule.dense_tiles();
  if (is_counted(params.grouping)) {
    gpu::build_group_table(schedule, params.grouping, params.groups, table_memory);
    tiles = uniform(table.tile_begin[schedule.groups]) * schedule.n_tiles.value;
  }

  JobCursor at(control().jobs);
  Cursor late_slot;
  Tickets tickets(params.tickets);
#pragma unroll 1
  for (int index = schedule.first_tile(blockIdx.x); index < tiles; index += schedule.wave) {
    const Job job = dense ? dense_job(schedule, index) : grouped_job(params, table, index, tiles);
    const bool live = uniform(job.group) >= 0;
    if (live) {
      publish(at, job);
      if (params.has_late_step) produce_late_scales<Config>(params, job.in_uniform_registers(), late_slot);
    }
    if (params.tickets != nullptr)
      index = tickets.next(live ? schedule.k_tiles : 0, params.lookahead, params.lookahead);
  }
  publish(at, {{.token_group = -1}});
  ptx::cp_async_wait_all();
}

// The next two warps work out a dense GEMM's first tile by themselves, while the others set up.
class EarlyJobs {
 public:
  __device__ __forceinline__ explicit EarlyJobs(const GemmParams& params, bool has_registers = true)
      : params_(params), is_set_up_(!has_registers || params.grouping != Grouping::kNone) {
    if (is_set_up_) {
      wait_for_setup(params);
    } else {
      job = dense_job(params.schedule, params.schedule.first_tile(blockIdx.x));
    }
  }

  __device__ __forceinline__ bool wait() {
    if (!is_set_up_) return true;
    at_.ring.barriers.wait_full(at_);
    job = at_.job().in_uniform_registers();
    return job.token_group >= 0;
  }

  // Before each job's first use of shared memory.
  __device__ __forceinline__ void finish_setup() const {
    if (!is_set_up_) wait_for_setup(params_);
  }

  __device__ __forceinline__ void release() {
    at_.release();
    is_set_up_ = true;
  }

  Job job;

 private:
  const GemmParams& params_;
  JobCursor<Job, kJobs> at_{control().jobs};
  bool is_set_up_;
};

// ---- 3. The operand warp

template <class Config>
__device__ __forceinline__ void produce_operands(const GemmParams& params) {
  const KRange range = own_k_range<Config>(params);
  const int end = range.first + range.count;
  const bool multicast = Config::has(kMulticast) && params.schedule.multicast > 1;
  const bool gated = Config::has(kGated) && params.gemm.epilogue.gated();
  ProducerStage stage(params.layout.stages);
#pragma unroll 1
  for (EarlyJobs jobs(params); jobs.wait(); jobs.release()) {
    const Job& job = jobs.job;
    const auto rows = WeightRows::of<Config>(params.gemm, job.group, job.n_tile);
    const int weight_box = params.weight_boxes.holding(params.gemm.n - rows.first[0]);
    const int token_box = params.token_boxes.holding(job.rows);
    const WeightLoader<Config> weights{
        .map = &params.weight_maps[weight_box],
        .rows = rows,
        .bytes =
            (gated || multicast ? Config::kTileN : params.weight_boxes.rows[weight_box]) * Config::kRowBytes,
        .by_runs = gated,
        .multicast = multicast,
        .partners = static_cast<uint16_t>(3 << 2 * range.part),
        .must_last = job.weights_must_last};
    const TmaTokens tokens{.map = &params.token_maps[token_box],
                           .group = job.token_group,
                           .first_row = job.first_row,
                           .exist = !multicast || job.rows > 0,
                           .box_rows = params.token_boxes.rows[token_box]};
    const int trigger = job.last ? max(end - params.pdl_trigger, range.first) : end;
    jobs.finish_setup();
    load_operands(stage, weights, tokens,
                  {.first = range.first, .end = end, .with_pdl = true, .trigger = trigger});
  }
  // The CTA must outlive its partner's last releases.
  for (int slot = 0; multicast && slot < stage.layout.stages; ++slot, stage.Stage::advance())
    stage.wait_empty();
}

// ---- 4. The scale warp

template <class Copier>
__device__ __forceinline__ void copy_scales(const GemmParams& params, const EarlyJobs& jobs, Copier copier,
                                            Cursor& batch, int k_tiles) {
  jobs.finish_setup();
  ptx::griddepcontrol_wait();
  load_scales(params.layout.stages, batch, k_tiles, copier);
}

template <class Config>
__device__ __forceinline__ void produce_scales(const GemmParams& params) {
  if (!params.loads_scales) return wait_for_setup(params);
  constexpr bool kHasBlockCopier = !Config::kGroupScaled && Config::kFamily != Family::kSmallM;
  constexpr int kRows = Config::kFamily == Family::kLargeM ? kFullTileM : kMaxTileM;
  const gpu::Gemm& gemm = params.gemm;
  const KRange range = own_k_range<Config>(params);
  Cursor batch;
#pragma unroll 1
  for (EarlyJobs jobs(params, !Config::has(kGated)); jobs.wait(); jobs.release()) {
    const Job& job = jobs.job;
    const ScaleSpan span{WeightRows::of<Config>(gemm, job.group, job.n_tile), job.token_group, job.rows,
                         range.first, params.schedule.k_tiles};
    if (!kHasBlockCopier || !params.block_scaled) {
      const auto source_row = [&](int row) { return job.first_row + row; };
      copy_scales(params, jobs, ScaleCopierOf<Config, decltype(source_row)>(gemm, span, source_row), batch,
                  range.count);
    } else if (gemm.token_scales.vector == 4 && range.first % 4 == 0) {
      copy_scales(params, jobs, BlockScaleCopier<4, kRows>(gemm, span, job.first_row), batch, range.count);
    } else {
      copy_scales(params, jobs, BlockScaleCopier<1, kRows>(gemm, span, job.first_row), batch, range.count);
    }
  }
  ptx::cp_async_wait_all();
}

// ---- 5. The consumers

__device__ __forceinline__ MulticastStage multicast_stage(const GemmParams& params) {
  const GemmSchedule& schedule = params.schedule;
  return {params.layout.stages, schedule.k_range(blockIdx.x).part * schedule.multicast, schedule.multicast};
}

// An SM takes as long to send out a full tile as to multiply two K tiles, so one that another follows is left
// to the store warp. Only that can send a transposed one.
template <class Config>
__device__ __forceinline__ bool is_for_store_warp(const GemmParams& params, const Job& job) {
  if (Config::has(kTransposed)) return true;
  return params.has_store_warp && job.rows >= kFullTileM && !job.last;
}

template <class Config, class AnyStage>
struct Consumer {
  const GemmParams& params;
  AnyStage stage;
  JobCursor<Job, kJobs> at{control().jobs};
  Cursor late_slot{}, output_turn{};

  __device__ __forceinline__ void run() {
    const gpu::Epilogue& epilogue = params.gemm.epilogue;
    const KRange range = own_k_range<Config>(params);
#pragma unroll 1
    for (; at.wait(); at.release()) {
      const int warp = gpu::warp_index();
      const TileShape shape{
          .rows = uniform(at.job().rows),
          .k_tiles = range.count,
          .token_scales = epilogue.late_token_scales ? TokenScaling::kOnes : TokenScaling::kByKTile,
          .block_end = epilogue.block_end(),
          .row_scales = RowScales::of<Config>(params.gemm, at.job().group, at.job().n_tile, range.first,
                                              stage.layout, warp),
          .row_zeros = RowScales::of<Config, true>(params.gemm, at.job().group, at.job().n_tile, range.first,
                                                   stage.layout, warp)};
      run_tile<Config>(shape, warp, stage, *this);
      if (params.has_late_step) {
        control().late_scales.release(late_slot);
        late_slot.advance(kLateSlots);
      }
    }
    ptx::cp_async_bulk_wait_read();
  }

  // The epilogue.
  template <class Tile>
  __device__ __forceinline__ void finish(Tile& tile) {
    // Worked out again, since the largest main loop has no register to keep them in.
    const Job job = at.job().in_uniform_registers();
    const int warp = gpu::warp_index();
    const gpu::Epilogue& epilogue = params.gemm.epilogue;
    const bool gated = Config::has(kGated) && epilogue.gated();
    bool borrows_stage = kIsFull<Tile> && is_for_store_warp<Config>(params, job);
    if constexpr (Config::kNeedsDecoding) borrows_stage = is_staged(params, job, tile);
    if (gated) borrows_stage = hidden_needs_stage(tile);
    if (!borrows_stage) leave_stage(tile, stage);

    if constexpr (Config::has(kSplitK)) {
      if (params.schedule.split_k.value > 1 &&
          !reduce_split_k(params, tile.accum, warp, control().parts_arrived))
        return;
    }
    if (params.has_late_step) {
      control().late_scales.wait_full(late_slot);
      late_scales_at<Config>(params, late_slot)
          .apply(tile, Config::kFamily == Family::kLargeM && params.late_by_token);
    }
    if constexpr (Config::has(kGated)) {
      if (gated) {
        const int first_row = job.token_group * params.schedule.rows + job.first_row;
        store_hidden<Config>({epilogue, job.group, first_row, job.rows, job.n_tile}, tile, stage);
        if (borrows_stage) leave_stage(tile, stage);
        return;
      }
    }
    if constexpr (kIsFull<Tile>) {
      control().output.wait_empty(output_turn);
      if (borrows_stage) {
        write_slices<Config::has(kTransposed)>(params.out.dtype, tile, warp, stage);
        gpu::warp_arrive(&control().output.full[0]);
        output_turn.advance(1);
        return stage.advance();
      }
    }
    if constexpr (Config::kNeedsDecoding) {
      if (borrows_stage) {
        store_staged(params.out, job, tile, warp, stage.memory());
        return leave_stage(tile, stage);
      }
    }
    store_output(params, job, tile, warp);
  }
};

// ---- 6. The store warp. It releases the tile's last stage in the consumers' place.

template <class Config>
__device__ __forceinline__ void send_tiles(const GemmParams& params) {
  constexpr int kTileN = Config::kTileN;
  MulticastStage stage = multicast_stage(params);
  stage.slot = -1;
  Cursor turn;
#pragma unroll 1
  for (JobCursor at(control().jobs); at.wait(); at.release()) {
    const Job job = at.job().in_uniform_registers();
    stage.skip(params.schedule.k_tiles);  // to the tile's last
    if (!is_for_store_warp<Config>(params, job)) continue;
    control().output.wait_full(turn);
    send_slices<Config>(params, job, stage.address(), 0, kSlicesInStage<kTileN>);
    stage.release<kConsumerWarps>(stage);
    // Loads queue behind stores, so the last slice lets them catch up, for about a quarter of the next tile.
    constexpr int kQuarterKTileNs = 160, kMostKTiles = 16;
    if (!Config::has(kTransposed) || !job.last)
      __nanosleep(kQuarterKTileNs * min(params.schedule.k_tiles, kMostKTiles));
    send_slices<Config>(params, job, ptx::shared_address(spare_chunk(0)), kTileN - kSliceColumns, 1);
    control().output.release(turn);
    turn.advance(1);
  }
}

// A small-M CTA takes half the registers, so that the stream's next kernel can join its SM.
template <class Config>
__global__ void __launch_bounds__(kCtaThreads, Config::kFamily == Family::kSmallM ? 2 : 1)
    kernel(const __grid_constant__ GemmParams params) {
  constexpr bool kSmall = Config::kFamily == Family::kSmallM;
  const int warp = gpu::warp_index();
  if (warp < kConsumerWarps) {
    init_shared_memory(params, warp);
    wait_for_setup(params);
    ptx::setmaxnreg_inc<kSmall ? 104 : 232>();
    if (params.prefetch > 0) prefetch_weights<Config>(params);
    if constexpr (Config::has(kMulticast)) {
      Consumer<Config, MulticastStage>{params, multicast_stage(params)}.run();
    } else {
      Consumer<Config, Stage>{params, Stage(params.layout.stages)}.run();
    }
    return;
  }
  ptx::setmaxnreg_dec<kSmall ? 32 : 40>();
  if (warp == kOperandWarp) {
    produce_operands<Config>(params);
  } else if (warp == kScaleWarp) {
    produce_scales<Config>(params);
  } else if (warp == kSchedulerWarp) {
    schedule_tiles<Config>(params);
  } else {
    prefetch_maps(params);
    if (params.pdl_trigger == kAtStart) ptx::griddepcontrol_launch_dependents();
    wait_for_setup(params);
    if (Config::kFamily == Family::kLargeM && !Config::has(kTransposed) && params.out_is_aligned &&
        ptx::elect_sync())
      ptx::prefetch_tensormap(&params.warp_out_map);
    if (!kSmall && !Config::kNeedsDecoding && params.has_store_warp) send_tiles<Config>(params);
  }
}

}  // namespace ng::sm90::gemm
