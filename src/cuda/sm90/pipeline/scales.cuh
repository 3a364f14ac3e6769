// The scales that promotion uses. One warp copies them, a batch of four K tiles at a time, well ahead of
// the weights: they come in small pieces, and the slowest of those is very late.
#pragma once

#include "cuda/sm90/pipeline/operands.cuh"

namespace ng::sm90 {

// An operand whose scales are applied after the last K tile leaves these ones in place. By the
// CTA's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void fill_scales_with_ones(const StageLayout& layout) {
#pragma unroll 1
  for (int at = layout.first_scales + 16 * threadIdx.x; at < layout.end; at += 16 * kThreads)
    *reinterpret_cast<float4*>(shared_memory + at) = {1.0F, 1.0F, 1.0F, 1.0F};
}

// One operand's scales for a tile, batch after batch. This warp's instructions delay the consumers', so all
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

// The scales that one tile needs.
struct ScaleSpan {
  WeightRows weight_rows;
  int token_group, rows;
  int first_k_tile, k_tiles;  // where the CTA starts, and how many the GEMM has
};

// Both operands' scales, in any layout.
template <class Config, class SourceRow>
struct AnyScaleCopier {
  const gpu::Epilogue& epilogue;
  const ScaleSpan& span;
  SourceRow source_row;
  ScaleCopier tokens, weights;

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    const int units = Config::kTileN >> layout.unit_shift;
    const auto unit_row = [&](int unit) { return span.weight_rows.at(unit << layout.unit_shift); };
    if (Config::kGroupScaled || !epilogue.late_weight_scales) {
#pragma unroll 1
      for (int part = 0; part < Config::kScalesInKTile; ++part)
        weights.copy_batch<-16>(to - 16 * (1 + part * units), units, unit_row);
    }
    if (!epilogue.late_token_scales) tokens.copy_batch<16>(to, span.rows, source_row);
  }
};

// source_row(row) is a tile row's place among the tokens.
template <class Config, class SourceRow>
__device__ __forceinline__ AnyScaleCopier<Config, SourceRow> any_scale_copier(const gpu::Gemm& gemm,
                                                                              const ScaleSpan& span,
                                                                              SourceRow source_row) {
  constexpr int kGroups = Config::kScalesInKTile;
  return {gemm.epilogue, span, source_row,
          ScaleCopier(gemm.token_scales, span.token_group, span.first_k_tile, span.k_tiles, span.k_tiles),
          ScaleCopier(gemm.weight_scales, span.weight_rows.group, span.first_k_tile * kGroups,
                      kGroups == 1 ? span.k_tiles : gemm.k / Config::kGroupK, span.k_tiles * kGroups)};
}

// The same for the usual FP8 scheme, in a third of the instructions: weights in blocks, and up to kRows
// consecutive tokens with scales of their own, of which a lane copies kVector at once.
template <int kVector, int kRows>
class BlockScaleCopier {
 public:
  __device__ __forceinline__ BlockScaleCopier(const gpu::Gemm& gemm, const ScaleSpan& span, int first_row)
      : weights_(gemm.weight_scales),
        tokens_(gemm.token_scales),
        lane_(lane_index()),
        left_(span.k_tiles - span.first_k_tile),
        own_rows_(span.rows - lane_ / kLanesInRow),
        has_unit_(lane_ / 2 * kUnitRows < 2 * span.weight_rows.run),
        weight_(weights_.at(span.weight_rows.group, span.weight_rows.at(lane_ / 2 * kUnitRows),
                            span.first_k_tile + lane_ % 2)),
        token_(tokens_.at(span.token_group, 0, span.first_k_tile + lane_ % kLanesInRow * kVector) +
               (first_row + lane_ / kLanesInRow) * tokens_.row_stride) {}

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& /*layout*/) {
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

// copier.copy_batch takes the shared address of a batch's first token scale.
template <class Copier>
__device__ __forceinline__ void load_scales(const StageLayout& layout, Cursor& batch, int k_tiles,
                                            Copier copier) {
  auto& ring = pipeline().scales;
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; k_tile += kScaleBatch) {
    ring.wait_empty(batch);
    copier.copy_batch(
        ptx::shared_address(shared_memory) + layout.first_token_scale + batch.slot * layout.batch_bytes,
        layout);
    ptx::cp_async_mbarrier_arrive(&ring.full[batch.slot]);
    batch.advance(kScaleSlots);
  }
}

}  // namespace ng::sm90
