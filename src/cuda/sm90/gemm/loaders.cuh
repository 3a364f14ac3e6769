// The helper warps of a product. One loads weights and tokens, one their scales, and one an epilogue's
// factors.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/gemm/shared.cuh"

namespace ng::sm90 {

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

template <class Tiles, bool kMayPair>
__device__ __forceinline__ void feed_operands(const GemmParams& params) {
  constexpr int kWeightBytes = Tiles::kColumns * Tiles::kRowBytes;
  const KRange range = params.schedule.k_range(blockIdx.x);
  Stage stage(params.layout.stages);
  const bool paired = kMayPair && params.schedule.pair > 1;
  int loaded = 0;
  for_each_tile([&](const GemmWork& job) {
    const GemmWork work = uniform_copy(job);
    const WeightRows rows = weight_rows_of<Tiles::kColumns>(params, work.group, work.column);
    const int weight_box = params.weight_boxes.holding(params.weight_rows - rows.first[0]);
    const int token_box = params.token_boxes.holding(work.rows);
    const CUtensorMap* weight_map = &params.weight_boxes.maps[weight_box];
    const int weight_bytes =
        params.gated || paired ? kWeightBytes : params.weight_boxes.rows[weight_box] * Tiles::kRowBytes;
    const int token_bytes = work.rows > 0 ? params.token_boxes.rows[token_box] * kScaleBlock : 0;
    const auto policy = weight_policy<Tiles>(work.weights_must_last);
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int block = 0; block < range.blocks; ++block) {
      if (work.last && range.blocks - block <= params.handover) ptx::griddepcontrol_launch_dependents();
      const int k = range.first + block;
      stage.wait_empty();
      if (ptx::elect_sync()) {
        ptx::mbarrier_arrive_expect_tx(stage.full(), weight_bytes + token_bytes);
        const uint32_t weights = stage.address(), tokens = weights + kWeightBytes;
        if (paired) {
          // Each block of the pair fetches one run for both.
          const bool second = blockIdx.x % 2 != 0;
          ptx::cp_async_bulk_tensor_multicast(weights + (second ? kWeightBytes / 2 : 0), weight_map,
                                              k * Tiles::kRowBytes, second ? rows.first[1] : rows.first[0],
                                              work.group, stage.full(), 3 << 2 * range.part, policy);
        } else {
          ptx::cp_async_bulk_tensor(weights, weight_map, k * Tiles::kRowBytes, rows.first[0], work.group,
                                    stage.full(), policy);
          if (params.gated) {
            ptx::cp_async_bulk_tensor(weights + kWeightBytes / 2, weight_map, k * Tiles::kRowBytes,
                                      rows.first[1], work.group, stage.full(), policy);
          }
        }
        if (token_bytes > 0) {
          ptx::cp_async_bulk_tensor(tokens, &params.token_boxes.maps[token_box], k * kScaleBlock,
                                    work.first_row, work.token_group, stage.full(), ptx::L2Policy::kNormal);
        }
        gemm_control().stages_loaded = loaded + block + 1;
      }
      stage.advance();
    }
    loaded += range.blocks;
  });
  // The block must outlive the other's last releases.
  for (int slot = 0; paired && slot < stage.layout.stages; ++slot, stage.advance()) stage.wait_empty();
}

template <class Tiles>
__device__ __forceinline__ void feed_scales(const GemmParams& params) {
  const KRange range = params.schedule.k_range(blockIdx.x);
  const StageLayout& layout = params.layout.stages;
  gpu::Cursor batch;
  for_each_tile([&](const GemmWork& job) {
    const GemmWork work = uniform_copy(job);
    load_scales(layout, batch, range.blocks, [&](uint32_t to, int block) {
      ptx::griddepcontrol_wait();
      if (!params.weights.scales_last) {
        copy_weight_scales<Tiles::kGroup>(to, layout, params.weights.scales,
                                          weight_rows_of<Tiles::kColumns>(params, work.group, work.column),
                                          range.first + block, params.k);
      }
      if (params.tokens.scales_last) return;
      copy_scales(to, work.rows, params.tokens.scales, work.token_group, range.first + block,
                  params.schedule.k_blocks, work.first_row);
    });
  });
  ptx::cp_async_wait_all();
}

template <class Tiles>
__device__ __forceinline__ void feed_factors(const GemmParams& params) {
  auto& ring = gemm_control().factor_ring;
  gpu::Cursor at;
  for_each_tile([&](const GemmWork& job) {
    const GemmWork work = uniform_copy(job);
    const WeightRows rows = weight_rows_of<Tiles::kColumns>(params, work.group, work.column);
    Factors& factors = factors_at(params, at);
    const auto copy = [](float& to, const GemmOperand& operand, int group, int row) {
      if (operand.scales_last)
        return ptx::cp_async_4(ptx::shared_address(&to), operand.scales.at(group, row));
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
  });
  ptx::cp_async_wait_all();
}

}  // namespace ng::sm90
