// The scales that promotion uses. One warp copies them, a batch of four blocks of K at a time, well ahead of
// the weights: they come in small pieces, and the slowest of those is very late.
#pragma once

#include "cuda/parts/scale_table.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/tiles/stages.cuh"
#include "cuda/sm90/tiles/weights.cuh"

namespace ng::sm90 {

// An operand whose scales are applied after the last block of K leaves these ones in place. By the
// block's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void fill_scales_with_ones(const StageLayout& layout) {
#pragma unroll 1
  for (int at = layout.first_scales + 16 * threadIdx.x; at < layout.end; at += 16 * kThreads)
    *reinterpret_cast<float4*>(shared_memory + at) = {1.0F, 1.0F, 1.0F, 1.0F};
}

// One operand's scales for a tile, batch after batch. This warp's instructions delay the math warps', so all
// that can be is worked out once.
class ScaleCopier {
 public:
  // From the scale `first` along K, of the `count` that exist. Zeros follow those, for as far as `reach`.
  __device__ __forceinline__ ScaleCopier(const gpu::ScaleTable& table, int group, int first, int count,
                                         int reach)
      : table_(table),
        vector_(first % 4 == 0   ? table.vector
                : first % 2 == 0 ? min(table.vector, 2)
                                 : 1) {
    lane_shift_ = reach - first <= vector_ ? 0 : vector_ == 1 ? 2 : vector_ == 2 ? 1 : 0;
    const int own = first + own_scale();
    left_ = count - own;
    column_ = table.at(group, 0, left_ > 0 ? own : 0);
  }

  // The next four scales of each row, kPitch bytes apart. source_row(row) is its row in the table.
  template <int kPitch, class SourceRow>
  __device__ __forceinline__ void copy_batch(uint32_t to, int rows, SourceRow source_row) {
    const int first_row = lane_index() >> lane_shift_, step = gpu::kLanes >> lane_shift_;
    const int bytes = 4 * max(0, min(left_, vector_));
    to += kPitch * first_row + 4 * own_scale();
    const auto copy = [&](void (*cp_async)(uint32_t, const void*, int)) {
#pragma unroll 1
      for (int row = first_row; row < rows; row += step, to += kPitch * step)
        cp_async(to, column_ + (source_row(row) >> table_.row_shift) * table_.row_stride, bytes);
    };
    if (vector_ == 4) {
      copy(ptx::cp_async_16);
    } else if (vector_ == 2) {
      copy(ptx::cp_async_8);
    } else {
      copy(ptx::cp_async_4);
    }
    left_ -= kScaleBatch;
    if (left_ > 0) column_ += kScaleBatch * table_.k_stride;
  }

 private:
  __device__ __forceinline__ int own_scale() const {
    return (lane_index() & ((1 << lane_shift_) - 1)) * vector_;
  }

  const gpu::ScaleTable& table_;
  int vector_;      // scales that a lane copies at once
  int lane_shift_;  // log2 of the lanes that share a row
  int left_;        // scales that exist, from the lane's next one on
  const float* column_;
};

// kGroup: the weights that share a scale along K, of which there are `k`.
template <int kGroup>
class WeightScaleCopier {
 public:
  __device__ __forceinline__ WeightScaleCopier(const gpu::ScaleTable& table, const WeightRows& rows,
                                               int first_block, int k)
      : rows_(rows),
        copier_(table, rows.group, first_block * kGroups, ceil_div(k, kGroup),
                ceil_div(k, kScaleBlock) * kGroups) {}

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    const int units = 2 * rows_.run >> layout.unit_shift;
#pragma unroll 1
    for (int part = 0; part < kGroups; ++part) {
      copier_.copy_batch<-16>(to - 16 * (1 + part * units), units,
                              [&](int unit) { return rows_.at(unit << layout.unit_shift); });
    }
  }

 private:
  static constexpr int kGroups = kScaleBlock / kGroup;
  WeightRows rows_;
  ScaleCopier copier_;
};

// Both of the above for the usual FP8 scheme, in a third of the instructions: weights in blocks, and up to
// kRows consecutive tokens with scales of their own, of which a lane copies kVector at once.
template <int kVector, int kRows>
class BlockScaleCopier {
 public:
  __device__ __forceinline__ BlockScaleCopier(const gpu::ScaleTable& weights, const WeightRows& weight_rows,
                                              const gpu::ScaleTable& tokens, int token_group, int first_row,
                                              int rows, int first_block, int k_blocks)
      : weights_(weights),
        tokens_(tokens),
        lane_(lane_index()),
        left_(k_blocks - first_block),
        own_rows_(rows - lane_ / kLanesInRow),
        has_unit_(lane_ / 2 * kUnitRows < 2 * weight_rows.run),
        weight_(
            weights.at(weight_rows.group, weight_rows.at(lane_ / 2 * kUnitRows), first_block + lane_ % 2)),
        token_(tokens.at(token_group, 0, first_block + lane_ % kLanesInRow * kVector) +
               (first_row + lane_ / kLanesInRow) * tokens.row_stride) {}

  __device__ __forceinline__ void copy_batch(uint32_t to) {
#pragma unroll
    for (int k = 0; k < kScaleBatch; k += 2, weight_ += 2 * weights_.k_stride) {
      if (has_unit_ && k + lane_ % 2 < left_)
        ptx::cp_async_4(to - 16 * (1 + lane_ / 2) + 4 * (k + lane_ % 2), weight_, 4);
    }
    const int own_left = left_ - lane_ % kLanesInRow * kVector;
    const int rows = own_left > 0 ? own_rows_ : 0, bytes = kVector == 1 ? 4 : 4 * min(own_left, kVector);
    const float* source = token_;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, source += kRowsAtOnce * tokens_.row_stride) {
      const uint32_t at = to + 16 * row + 4 * kVector * lane_;
      if (row < rows) kVector == 4 ? ptx::cp_async_16(at, source, bytes) : ptx::cp_async_4(at, source, bytes);
    }
    token_ += kScaleBatch * tokens_.k_stride;
    left_ -= kScaleBatch;
  }

 private:
  static constexpr int kLanesInRow = kScaleBatch / kVector, kRowsAtOnce = gpu::kLanes / kLanesInRow;
  const gpu::ScaleTable &weights_, &tokens_;
  int lane_, left_, own_rows_;
  bool has_unit_;
  const float *weight_, *token_;
};

// Calls copy(the shared address of a batch's first token scale) for each of a tile's batches.
template <class Copy>
__device__ __forceinline__ void load_scales(const StageLayout& layout, gpu::Cursor& batch, int k_blocks,
                                            Copy copy) {
  auto& ring = pipeline().scales;
#pragma unroll 1
  for (int block = 0; block < k_blocks; block += kScaleBatch) {
    ring.wait_empty(batch);
    copy(ptx::shared_address(shared_memory) + layout.first_token_scale + batch.slot * layout.batch_bytes);
    ptx::cp_async_mbarrier_arrive(&ring.full[batch.slot]);
    batch.advance(kScaleSlots);
  }
}

}  // namespace ng::sm90
