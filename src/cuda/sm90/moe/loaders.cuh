// What fills a stage. One warp loads weights and tokens, or a combine's inputs; another loads scales.
#pragma once

#include "cuda/parts/counters.cuh"
#include "cuda/sm90/moe/shared.cuh"
#include "cuda/sm90/tiles/load_scales.cuh"

namespace ng::sm90 {

// The operand warp's expected bytes, and each of its lanes.
inline constexpr int kStageArrivals = 1 + 32;

// The operand warp's place in the ring. Its count tells the scheduler when to draw the next ticket.
struct OperandStage : Stage {
  using Stage::Stage;
  int loaded = 0;

  __device__ __forceinline__ void advance() {
    Stage::advance();
    control().stages_loaded = ++loaded;
  }
};

// Asynchronously, from global to shared memory.
__device__ __forceinline__ void copy_words(const void* to, const void* from, int count) {
#pragma unroll 1
  for (int i = lane_index(); i < count; i += 32)
    ptx::cp_async_4(ptx::shared_address(to) + 4 * i, static_cast<const int*>(from) + i);
}

// Waits for a down tile's hidden activations. Once every up tile is known to be finished, that costs nothing.
__device__ __forceinline__ void wait_for_hidden(const MoeParams& params, const Work& work,
                                                bool& all_up_finished) {
  if (all_up_finished || !gpu::uniform(work.kind == WorkKind::kDown)) return;
  const MoeSchedule& schedule = params.schedule;
  const int row_tiles =
      gpu::group_table_at(shared_expert_table(params), schedule.experts).tile_begin[schedule.experts];
  const Condition all_up{MoeSchedule::kAllUpCounter, row_tiles * schedule.up_columns};
  const Condition condition = lane_index() == 0 ? all_up : work.input;
  const unsigned holds = __ballot_sync(
      gpu::kWholeWarp, ptx::ld_acquire(params.counters + condition.counter) >= condition.target);
  all_up_finished = (holds & 1) != 0;
  if (holds == 0) gpu::wait_for(params.counters, work.input);
  __syncwarp();
}

// A tile's weights are two halves of 128 rows: gate and up, or the lower and upper rows of down.
__device__ __forceinline__ int first_weight_row(const MoeParams& params, const Work& work, int half) {
  if (work.kind == WorkKind::kDown) return work.column * kTileColumns + half * kScaleBlock;
  return work.column * kScaleBlock + half * params.gating.channels;
}

// A down tile reads consecutive rows of the hidden activations; an up tile gathers its pairs' tokens.
__device__ __forceinline__ int source_row(const MoeParams& params, const Job& job, int row) {
  return job.work.kind == WorkKind::kDown ? job.work.first_row + row : params.top_k.token_of(job.pairs[row]);
}

__device__ __forceinline__ const gpu::GroupRows& source_of(const MoeParams& params, const Work& work) {
  return work.kind == WorkKind::kDown ? params.hidden : params.tokens;
}

// TMA cannot gather, so eight lanes copy each row and swizzle it by hand. Rows past the tile's last keep
// whatever the stage held: they only reach sums that nobody stores.
template <class Tiles>
__device__ __forceinline__ void load_operands(const MoeParams& params, const Job& job, OperandStage& stage) {
  constexpr int kWeightBytes = kTileColumns * Tiles::kRowBytes;
  Control& shared = control();
  const gpu::GroupRows& source = source_of(params, job.work);
  const int rows = gpu::uniform(job.work.rows);
  for (int row = lane_index(); row < rows; row += 32) {
    shared.row_offsets[row] = source_row(params, job, row) * source.row_bytes;
  }
  __syncwarp();

  const int first_row = lane_index() / 8 * 4;
  const int chunk = lane_index() % 8;
  const uint32_t in_stage = kWeightBytes + first_row * kScaleBlock + (chunk ^ (first_row % 8)) * 16;
  const uint8_t* from = source.data + chunk * 16;
  const CUtensorMap* map =
      gpu::uniform(job.work.kind == WorkKind::kDown) ? &params.down_map : &params.gate_up_map;
  const int expert = gpu::uniform(job.work.expert);
  const int weight_rows[] = {gpu::uniform(first_weight_row(params, job.work, 0)),
                             gpu::uniform(first_weight_row(params, job.work, 1))};
  const auto policy = weight_policy<Tiles>(gpu::uniform(job.work.shares_weights) != 0);
  const int k_end = gpu::uniform(job.work.stages) * Tiles::kRowBytes;
  for (int k = 0; k < k_end; k += Tiles::kRowBytes, from += kScaleBlock) {
    if (params.burst && k % (2 * Tiles::kRowBytes) == 0 && k + Tiles::kRowBytes < k_end) {
      Stage next = stage;
      next.advance();
      next.wait_empty();
    }
    stage.wait_empty();
    if (ptx::elect_sync()) {
      uint64_t* full = stage.full();
      ptx::mbarrier_arrive_expect_tx(full, kWeightBytes);
      for (int half = 0; half < 2; ++half) {
        ptx::cp_async_bulk_tensor(stage.address() + half * kWeightBytes / 2, map, k, weight_rows[half],
                                  expert, full, policy);
      }
    }
    const uint32_t to = stage.address() + in_stage;
#pragma unroll
    for (int batch = 0; batch < kMaxWidth; batch += 2 * kRowStep) {
      if (batch >= rows) break;
      const auto* offsets = reinterpret_cast<const uint4*>(shared.row_offsets + batch + first_row);
      const uint4 low = offsets[0], high = offsets[kRowStep / 4];
      const uint32_t offset[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = batch + i / 4 * kRowStep + i % 4;
        if (row < kMaxWidth && row < rows - first_row)
          ptx::cp_async_16((to ^ (i % 4 * 16)) + row * kScaleBlock, from + offset[i]);
      }
    }
    // wgmma reads the rows on the strength of this barrier alone: a proxy fence would stall every block of K.
    ptx::cp_async_mbarrier_arrive(stage.full());
    stage.advance();
  }
}

// A combine's stage holds the expert outputs of some consecutive tokens. Those of dead pairs are not read.
__device__ __forceinline__ void load_partials(const MoeParams& params, const Job& job, OperandStage& stage) {
  gpu::wait_for(params.counters, job.work.input);
  ptx::fence_proxy_async_global();
  const int stage_pairs = params.schedule.stage_tokens * params.top_k.count;
  const int pairs = gpu::uniform(job.work.rows) * params.top_k.count;
  for (int first = 0; first < pairs; first += stage_pairs) {
    const int count = min(stage_pairs, pairs - first);
    const auto live_from = [&](int base) {
      const int pair = base + lane_index();
      return __ballot_sync(gpu::kWholeWarp,
                           pair < count && job.router_weights[first + pair] != gpu::kNoExpert);
    };
    uint64_t live = live_from(0) | static_cast<uint64_t>(live_from(32)) << 32;
    const uint8_t* from =
        partials_at(params, job.work.place, job.work.first_row * params.top_k.count + first);
    const uint32_t to = stage.address();
    stage.wait_empty();
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(stage.full(), __popcll(live) * kPartialBytes);
      while (live != 0) {  // one copy for each run of live pairs
        const uint64_t rest = live & (live + (live & -live));
        const int offset = (__ffsll(static_cast<int64_t>(live)) - 1) * kPartialBytes;
        ptx::cp_async_bulk(to + offset, from + offset, __popcll(live ^ rest) * kPartialBytes, stage.full(),
                           ptx::L2Policy::kEvictFirst);
        live = rest;
      }
    }
    __syncwarp();
    ptx::mbarrier_arrive(stage.full());
    stage.advance();
  }
}

__device__ __forceinline__ const gpu::ScaleTable& weight_scales_of(const MoeParams& params,
                                                                   const Work& work) {
  return work.kind == WorkKind::kDown ? params.down_scales : params.gate_up_scales;
}

__device__ __forceinline__ WeightRows weight_rows_of(const MoeParams& params, const Work& work) {
  return {.group = work.expert,
          .first = {first_weight_row(params, work, 0), first_weight_row(params, work, 1)},
          .run = kScaleBlock,
          .last = (work.kind == WorkKind::kDown ? params.hidden_size : 2 * params.gating.channels) - 1};
}

// For scales_last.
__device__ __forceinline__ void copy_row_scales(const MoeParams& params, const Work& work, float* to) {
  const WeightRows rows = weight_rows_of(params, work);
#pragma unroll 1
  for (int row = lane_index(); row < kTileColumns; row += 32)
    ptx::cp_async_4(ptx::shared_address(to + row),
                    weight_scales_of(params, work).at(rows.group, rows.at(row)));
}

template <class Tiles>
__device__ __forceinline__ void load_tile_scales(const MoeParams& params, const Job& job, Cursor& batch) {
  const Work& work = job.work;
  const int k_blocks = gpu::uniform(work.stages);
  ScaleCopier tokens(source_of(params, work).scales, 0, 0, k_blocks, k_blocks);
  WeightScaleCopier<Tiles::kGroup> weights(
      weight_scales_of(params, work), weight_rows_of(params, work), 0,
      work.kind == WorkKind::kDown ? params.gating.channels : params.hidden_size);
  load_scales(params.stages, batch, k_blocks, [&](uint32_t to) {
    tokens.copy_batch<16>(to, work.rows, [&](int row) { return source_row(params, job, row); });
    if (!params.scales_last) weights.copy_batch(to, params.stages);
  });
}

}  // namespace ng::sm90
