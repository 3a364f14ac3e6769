// The three operands of a stage, each loaded by a warp of its own. Weights depend on nothing but the routing,
// so their warp runs ahead while the other two wait for a down tile's input.
#pragma once

#include "cuda/parts/counters.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

// The weights' warp, each lane of the tokens' warp, and the scales' warp.
inline constexpr int kStageArrivals = 1 + 32 + 1;

__device__ __forceinline__ void load_weight_block(const MoeParams& params, const Work& work, int k_block,
                                                  Cursor& stage) {
  auto& ring = control().stage_ring;
  ring.wait_empty(stage);
  if (ptx::elect_sync()) {
    const CUtensorMap* map = work.kind == WorkKind::kDown ? &params.down_map : &params.gate_up_map;
    const uint32_t destination = ptx::shared_address(stage_at(params, stage.slot));
    ptx::mbarrier_arrive_expect_tx(&ring.full[stage.slot], kWeightBytes);
    for (int half = 0; half < 2; ++half) {
      ptx::cp_async_bulk_tensor(destination + half * kWeightBytes / 2, map, k_block * kScaleBlock,
                                gpu::first_weight_row(params, work, half), work.expert, &ring.full[stage.slot],
                                params.flags & 2 ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst);
    }
  }
  stage.advance(params.stages);
}

// Waits for a down tile's hidden activations. Once every up tile is known to be finished, that costs nothing.
__device__ __forceinline__ void wait_for_hidden(const MoeParams& params, const Work& work, bool& all_up_finished) {
  if (all_up_finished || !gpu::uniform(work.kind == WorkKind::kDown)) return;
  const MoeSchedule& schedule = params.schedule;
  const int row_tiles = gpu::expert_table_at(shared_expert_table(params), schedule.experts).tile_begin[schedule.experts];
  const Condition all_up{MoeSchedule::kAllUpCounter, row_tiles * schedule.up_columns};
  const Condition condition = lane_index() == 0 ? all_up : work.input;
  const unsigned holds =
      __ballot_sync(gpu::kWholeWarp, ptx::ld_acquire(params.counters + condition.counter) >= condition.target);
  all_up_finished = (holds & 1) != 0;
  if (holds == 0) gpu::wait_for(params.counters, work.input);
  __syncwarp();
}

// A down tile reads consecutive rows of the hidden activations; an up tile gathers its pairs' tokens.
__device__ __forceinline__ int source_row(const MoeParams& params, const Job& job, int row) {
  return job.work.kind == WorkKind::kDown ? job.work.first_row + row : params.token_of(job.pairs[row]);
}

__device__ __forceinline__ const gpu::GroupRows& source_of(const MoeParams& params, const Work& work) {
  return work.kind == WorkKind::kDown ? params.hidden : params.tokens;
}

// TMA cannot gather, so eight lanes copy each row and swizzle it by hand. Rows past the tile's last keep
// whatever the stage held: they only reach sums that nobody stores.
__device__ __forceinline__ void load_tokens(const MoeParams& params, const Job& job, Cursor& stage) {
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
  const uint8_t* from = source.data + job.work.k_begin * kScaleBlock + chunk * 16;
  for (int left = gpu::uniform(job.work.k_end - job.work.k_begin); left > 0; --left, from += kScaleBlock) {
    shared.stage_ring.wait_empty(stage);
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
        if (row < kMaxWidth && row < rows - first_row) ptx::cp_async_16((to ^ (i % 4 * 16)) + row * kScaleBlock, from + offset[i]);
      }
    }
    ptx::cp_async_mbarrier_arrive(&shared.stage_ring.full[stage.slot]);
    stage.advance(params.stages);
  }
}

// Lane 4r + i fetches the weight scale of the stage's scale row r for block k_block + i. Row 2 serves an up
// half that straddles two scale blocks, as it does when I is no multiple of 128.
__device__ __forceinline__ float load_weight_scale(const MoeParams& params, const Work& work, int k_block) {
  const bool down = work.kind == WorkKind::kDown;
  const Scales& scales = down ? params.down_scales : params.gate_up_scales;
  const int weight_rows = down ? params.hidden_size : 2 * params.intermediate_size;
  const int scale_row = lane_index() / kScaleBatch;
  const int row = gpu::first_weight_row(params, work, min(scale_row, 1)) + (scale_row >= 2 ? kScaleBlock - 1 : 0);
  return __ldg(scales.data + work.expert * scales.group_stride +
               min(row, weight_rows - 1) / kScaleBlock * scales.row_stride +
               min(k_block + lane_index() % kScaleBatch, work.k_end - 1) * scales.col_stride);
}

// Multiplies weight and token scales here, so that promotion is one FMA for each sum.
__device__ __forceinline__ void load_scales(const MoeParams& params, const Job& job, Cursor& stage) {
  constexpr int kRowsPerLane = ceil_div(kMaxWidth, 32);
  auto& ring = control().stage_ring;
  const Work& work = job.work;
  const int scale_rows = params.intermediate_size % kScaleBlock == 0 ? 2 : kScaleRows;
  const int k_begin = gpu::uniform(work.k_begin), k_end = gpu::uniform(work.k_end);
  for (int batch = k_begin & -kScaleBatch; batch < k_end; batch += kScaleBatch) {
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
      if (batch + block < k_begin || batch + block >= k_end) continue;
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
