// What fills a stage. One warp loads weights and tokens, or a combine's inputs; another loads scales.
#pragma once

#include "cuda/parts/counters.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

// The operand warp's expected bytes, each of its lanes, and the scale warp.
inline constexpr int kStageArrivals = 1 + 32 + 1;

// The operand warp's place in the ring. Its count tells the scheduler when to draw the next ticket.
struct OperandCursor : Cursor {
  int loaded = 0;

  __device__ __forceinline__ void advance(int stages) {
    Cursor::advance(stages);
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
      gpu::expert_table_at(shared_expert_table(params), schedule.experts).tile_begin[schedule.experts];
  const Condition all_up{MoeSchedule::kAllUpCounter, row_tiles * schedule.up_columns};
  const Condition condition = lane_index() == 0 ? all_up : work.input;
  const unsigned holds = __ballot_sync(
      gpu::kWholeWarp, ptx::ld_acquire(params.counters + condition.counter) >= condition.target);
  all_up_finished = (holds & 1) != 0;
  if (holds == 0) gpu::wait_for(params.counters, work.input);
  __syncwarp();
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
__device__ __forceinline__ void load_operands(const MoeParams& params, const Job& job, OperandCursor& stage) {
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
  const int weight_rows[] = {gpu::uniform(gpu::first_weight_row(params, job.work, 0)),
                             gpu::uniform(gpu::first_weight_row(params, job.work, 1))};
  const auto policy =
      gpu::uniform(job.work.shares_weights) ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  const int k_end = gpu::uniform(job.work.stages) * kScaleBlock;
  for (int k = 0; k < k_end; k += kScaleBlock, from += kScaleBlock) {
    shared.stage_ring.wait_empty(stage);
    if (ptx::elect_sync()) {
      uint64_t* full = &shared.stage_ring.full[stage.slot];
      ptx::mbarrier_arrive_expect_tx(full, kWeightBytes);
      for (int half = 0; half < 2; ++half) {
        ptx::cp_async_bulk_tensor(ptx::shared_address(stage_at(params, stage.slot)) + half * kWeightBytes / 2,
                                  map, k, weight_rows[half], expert, full, policy);
      }
    }
    const uint32_t to = ptx::shared_address(stage_at(params, stage.slot)) + in_stage;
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
    ptx::cp_async_mbarrier_arrive(&shared.stage_ring.full[stage.slot]);
    stage.advance(params.stages);
  }
}

// A combine's stage holds the expert outputs of some consecutive tokens. Those of dead pairs are not read.
__device__ __forceinline__ void load_partials(const MoeParams& params, const Job& job, OperandCursor& stage) {
  auto& ring = control().stage_ring;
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
    const uint32_t to = ptx::shared_address(stage_at(params, stage.slot));
    ring.wait_empty(stage);
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(&ring.full[stage.slot], __popcll(live) * kPartialBytes);
      while (live != 0) {  // one copy for each run of live pairs
        const uint64_t rest = live & (live + (live & -live));
        const int offset = (__ffsll(static_cast<int64_t>(live)) - 1) * kPartialBytes;
        ptx::cp_async_bulk(to + offset, from + offset, __popcll(live ^ rest) * kPartialBytes,
                           &ring.full[stage.slot], ptx::L2Policy::kEvictFirst);
        live = rest;
      }
    }
    __syncwarp();
    ptx::mbarrier_arrive(&ring.full[stage.slot]);
    stage.advance(params.stages);
  }
}

// What a loader does with a stage in which it has no part.
__device__ __forceinline__ void pass_stage(const MoeParams& params, Cursor& stage) {
  auto& ring = control().stage_ring;
  ring.wait_empty(stage);
  gpu::warp_arrive(&ring.full[stage.slot]);
  stage.advance(params.stages);
}

// Lane 4r + i fetches the weight scale of the stage's scale row r for block k_block + i. Row 2 serves an up
// half that straddles two scale blocks, as it does when I is no multiple of 128.
__device__ __forceinline__ float load_weight_scale(const MoeParams& params, const Work& work, int k_block) {
  const bool down = work.kind == WorkKind::kDown;
  const Scales& scales = down ? params.down_scales : params.gate_up_scales;
  const int weight_rows = down ? params.hidden_size : 2 * params.intermediate_size;
  const int scale_row = lane_index() / kScaleBatch;
  const int row =
      gpu::first_weight_row(params, work, min(scale_row, 1)) + (scale_row >= 2 ? kScaleBlock - 1 : 0);
  return __ldg(scales.data + work.expert * scales.group_stride +
               min(row, weight_rows - 1) / kScaleBlock * scales.row_stride +
               min(k_block + lane_index() % kScaleBatch, work.stages - 1) * scales.col_stride);
}

// Multiplies weight and token scales here, so that promotion is one FMA for each sum.
__device__ __forceinline__ void load_scales(const MoeParams& params, const Job& job, Cursor& stage) {
  constexpr int kRowsPerLane = ceil_div(kMaxWidth, 32);
  auto& ring = control().stage_ring;
  const Work& work = job.work;
  const int scale_rows = params.intermediate_size % kScaleBlock == 0 ? 2 : kScaleRows;
  const int k_blocks = gpu::uniform(work.stages);
  for (int batch = 0; batch < k_blocks; batch += kScaleBatch) {
    const float weight_scales = load_weight_scale(params, work, batch);
    const gpu::GroupRows& source = source_of(params, work);
    const int rows_left = work.rows - lane_index();
    float token_scales[kRowsPerLane][kScaleBatch] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      if (32 * i >= rows_left) continue;
      const int row = source_row(params, job, 32 * i + lane_index());
      *reinterpret_cast<float4*>(token_scales[i]) =
          __ldcg(reinterpret_cast<const float4*>(source.scales + (row * source.row_scales + batch)));
    }
#pragma unroll
    for (int block = 0; block < kScaleBatch; ++block) {
      if (batch + block >= k_blocks) break;
      ring.wait_empty(stage);
#pragma unroll 1
      for (int row = 0; row < scale_rows; ++row) {
        const float weight_scale = __shfl_sync(gpu::kWholeWarp, weight_scales, row * kScaleBatch + block);
        float* to = reinterpret_cast<float*>(stage_at(params, stage.slot) + scale_row_offset(params, row)) +
                    scale_position(lane_index());
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          if (32 * i < rows_left) to[32 * i] = weight_scale * token_scales[i][block];
        }
      }
      gpu::warp_arrive(&ring.full[stage.slot]);
      stage.advance(params.stages);
    }
  }
}

}  // namespace ng::sm90
