// What a product's helper warps load: weights and tokens, their scales, and an epilogue's factors.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/gemm/setup.cuh"

namespace ng::sm90 {

// for_each_tile for a loader, which works out a dense product's first tile by itself. Calls visit(work,
// is_set_up), which must call wait_for_setup if that is false.
template <class Visit>
__device__ __forceinline__ void for_each_load(const GemmParams& params, Visit visit) {
  GemmControl& shared = gemm_control();
  bool is_set_up = params.grouping != Grouping::kNone;
  GemmWork work;
  if (is_set_up) {
    wait_for_setup(params);
  } else {
    work = dense_work(params.schedule, params.schedule.first_tile(blockIdx.x));
  }
#pragma unroll 1
  for (gpu::Cursor at;; at.advance(kGemmJobs), is_set_up = true) {
    if (is_set_up) {
      shared.job_ring.wait_full(at);
      work = uniform_copy(shared.jobs[at.slot]);
      if (work.token_group < 0) return;
    }
    visit(work, is_set_up);
    shared.job_ring.release(at);
  }
}

// By the math warps, before the dependency wait: memory need not idle while the previous kernel finishes.
// Dense products only.
template <class Tiles>
__device__ __forceinline__ void prefetch_weights(const GemmParams& params) {
  constexpr int kLine = 128, kLanesInRow = kMathThreads / kScaleBlock;
  const GemmSchedule& schedule = params.schedule;
  const KRange range = schedule.k_range(blockIdx.x);
  const int first_row = schedule.dense_tile(schedule.first_tile(blockIdx.x)).column * Tiles::kColumns;
  const int bytes =
      min(params.prefetch, range.blocks - (params.k % kScaleBlock != 0 ? 1 : 0)) * Tiles::kRowBytes;
#pragma unroll 1
  for (int row = first_row + threadIdx.x / kLanesInRow;
       row < min(first_row + Tiles::kColumns, params.weight_rows); row += kScaleBlock) {
    ptx::prefetch_l2(params.weights.scales.at(0, row, range.first * (kScaleBlock / Tiles::kGroup)));
    const uint8_t* start =
        params.weight_data + row * params.weight_row_bytes + range.first * Tiles::kRowBytes;
#pragma unroll 1
    for (int at = threadIdx.x % kLanesInRow * kLine; at < bytes; at += kLanesInRow * kLine)
      ptx::prefetch_l2(start + at);
  }
}

// One thread runs a tile's whole loop, which keeps it short.
template <class Tiles, Role kRole>
__device__ __forceinline__ void feed_operands(const GemmParams& params) {
  constexpr int kWeightBytes = Tiles::kColumns * Tiles::kRowBytes;
  const KRange range = params.schedule.k_range(blockIdx.x);
  Stage stage(params.layout.stages);
  const bool paired = kRole == Role::kFull && params.schedule.pair > 1;
  const bool gated = kRole == Role::kMixed && params.gated;
  int loaded = 0;
  for_each_load(params, [&](const GemmWork& work, bool is_set_up) {
    const WeightRows rows = weight_rows_of<Tiles::kColumns>(params, work.group, work.column);
    const int weight_box = params.weight_boxes.holding(params.weight_rows - rows.first[0]);
    const int token_box = params.token_boxes.holding(work.rows);
    const CUtensorMap* weight_map = &params.weight_maps[weight_box];
    const bool has_tokens = !paired || work.rows > 0;
    const int bytes =
        (gated || paired ? kWeightBytes : params.weight_boxes.rows[weight_box] * Tiles::kRowBytes) +
        (has_tokens ? params.token_boxes.rows[token_box] * kScaleBlock : 0);
    const auto policy = weight_policy<Tiles>(work.weights_must_last);
    const int end = range.first + range.blocks;
    const int handover = work.last ? max(end - params.handover, range.first) : end;
    if (!is_set_up) wait_for_setup(params);
    if (ptx::elect_sync()) {
      Stage at = stage;
#pragma unroll 1
      for (int k = range.first; k < end; ++k, at.advance()) {
        if (k == handover) ptx::griddepcontrol_launch_dependents();
        at.wait_empty();
        ptx::mbarrier_arrive_expect_tx(at.full(), bytes);
        if (k == range.first) ptx::griddepcontrol_wait();  // so late that the first load follows at once
        const uint32_t weights = at.address();
        if (paired) {
          // Each block of the pair fetches one run for both.
          const bool second = blockIdx.x % 2 != 0;
          ptx::cp_async_bulk_tensor_multicast(weights + (second ? kWeightBytes / 2 : 0), weight_map,
                                              k * Tiles::kRowBytes, second ? rows.first[1] : rows.first[0],
                                              work.group, at.full(), 3 << 2 * range.part, policy);
        } else {
          ptx::cp_async_bulk_tensor(weights, weight_map, k * Tiles::kRowBytes, rows.first[0], work.group,
                                    at.full(), policy);
        }
        if (gated) {
          ptx::cp_async_bulk_tensor(weights + kWeightBytes / 2, weight_map, k * Tiles::kRowBytes,
                                    rows.first[1], work.group, at.full(), policy);
        }
        if (has_tokens) {
          ptx::cp_async_bulk_tensor(weights + kWeightBytes, &params.token_maps[token_box], k * kScaleBlock,
                                    work.first_row, work.token_group, at.full(), ptx::L2Policy::kNormal);
        }
        gemm_control(at.base).stages_loaded = loaded + k - range.first + 1;
      }
    }
    stage.skip(range.blocks);
    loaded += range.blocks;
  });
  // The block must outlive the other's last releases.
  for (int slot = 0; paired && slot < stage.layout.stages; ++slot, stage.advance()) stage.wait_empty();
}

template <class Tiles, Role kRole>
__device__ __forceinline__ void feed_scales(const GemmParams& params) {
  if (!params.loads_scales) return wait_for_setup(params);
  const KRange range = params.schedule.k_range(blockIdx.x);
  const StageLayout& layout = params.layout.stages;
  gpu::Cursor batch;
  for_each_load(params, [&](const GemmWork& work, bool is_set_up) {
    const int k_blocks = params.schedule.k_blocks;
    const gpu::ScaleTable &weight_table = params.weights.scales, &token_table = params.tokens.scales;
    const WeightRows rows = weight_rows_of<Tiles::kColumns>(params, work.group, work.column);
    const auto load = [&](auto copy) {
      if (!is_set_up) wait_for_setup(params);
      ptx::griddepcontrol_wait();
      load_scales(layout, batch, range.blocks, copy);
    };
    if (Tiles::kRowBytes == kScaleBlock && kRole != Role::kSlim && params.block_scaled) {
      const auto load_by = [&]<int kVector>() {
        BlockScaleCopier<kVector, kRole == Role::kFull ? kFullRows : kMaxWidth> both(
            weight_table, rows, token_table, work.token_group, work.first_row, work.rows, range.first,
            k_blocks);
        load([&](uint32_t to) { both.copy_batch(to); });
      };
      if (token_table.vector == 4 && range.first % 4 == 0) return load_by.template operator()<4>();
      return load_by.template operator()<1>();
    }
    ScaleCopier tokens(token_table, work.token_group, range.first, k_blocks, k_blocks);
    WeightScaleCopier<Tiles::kGroup> weights(weight_table, rows, range.first, params.k);
    load([&](uint32_t to) {
      if (!params.weights.scales_last) weights.copy_batch(to, layout);
      if (!params.tokens.scales_last)
        tokens.copy_batch<16>(to, work.rows, [&](int row) { return work.first_row + row; });
    });
  });
  ptx::cp_async_wait_all();
}

// By the scheduler, for the tile that it has just handed out.
template <class Tiles>
__device__ __forceinline__ void load_factors(const GemmParams& params, const GemmWork& work,
                                             gpu::Cursor& at) {
  auto& ring = gemm_control().factor_ring;
  const WeightRows rows = weight_rows_of<Tiles::kColumns>(params, work.group, work.column);
  Factors& factors = factors_at(params, at);
  const auto copy = [](float& to, const GemmOperand& operand, int group, int row) {
    if (operand.scales_last) return ptx::cp_async_4(ptx::shared_address(&to), operand.scales.at(group, row));
    to = 1.0F;
  };
  ring.wait_empty(at);
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int row = lane_index(); row < Tiles::kColumns; row += gpu::kLanes)
    copy(factors.weight_scales[row], params.weights, work.group, rows.at(row));
#pragma unroll 1
  for (int row = lane_index(); row < work.rows; row += gpu::kLanes)
    copy(factors.token_scales[row], params.tokens, work.token_group, work.first_row + row);
#pragma unroll 2
  for (int row = lane_index(); row < Tiles::kColumns; row += gpu::kLanes)
    factors.bias[row] =
        params.bias.present() ? gpu::load_float(params.bias, rows.at(row) * params.bias.col_stride) : 0.0F;
  ptx::cp_async_mbarrier_arrive(&ring.full[at.slot]);
  gpu::warp_arrive(&ring.full[at.slot]);
  at.advance(kFactorSlots);
}

}  // namespace ng::sm90
