// The scales that promotion uses. One warp copies them, a batch of four K tiles at a time, well ahead of
// the weights: they come in small pieces, and the slowest of those is very late.
#pragma once

#include "cuda/sm90/pipeline/group_scales.cuh"

namespace ng::sm90 {

// An operand whose scales are applied after the last K tile leaves these ones in place. By the
// CTA's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void fill_scales_with_ones(const StageLayout& layout) {
#pragma unroll 1
  for (int at = layout.first_scales + 16 * threadIdx.x; at < layout.end; at += 16 * kThreads)
    *reinterpret_cast<float4*>(shared_memory + at) = {1.0F, 1.0F, 1.0F, 1.0F};
}

// One operand's FP32 scales for a tile, batch after batch. This warp's instructions delay the consumers', so
// all that can be is worked out once.
class ScaleCopier {
 public:
  // From the scale `first` along K, of the `count` that exist.
  __device__ __forceinline__ ScaleCopier(const gpu::ScaleTable& table, int group, int first, int count)
      : table_(table),
        vector_(first % 4 == 0   ? table.vector
                : first % 2 == 0 ? min(table.vector, 2)
                                 : 1) {
    lane_shift_ = count - first <= vector_ ? 0 : vector_ == 1 ? 2 : vector_ == 2 ? 1 : 0;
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

// The scales of FP8 weights, which reach shared memory as FP32.
template <class Config>
class Fp8ScaleCopier {
 public:
  __device__ __forceinline__ Fp8ScaleCopier(const gpu::Gemm& gemm, const ScaleSpan& span)
      : table_(gemm.weight_scales),
        span_(span),
        floats_(table_, span.weight_rows.group, span.first_k_tile, span.k_tiles),
        k_tile_(span.first_k_tile) {}

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    const int units = Config::kTileN >> layout.unit_shift;
    const auto unit_row = [&](int unit) { return span_.weight_rows.at(unit << layout.unit_shift); };
    if (table_.dtype == NG_FLOAT32) return floats_.copy_batch<-16>(to - 16, units, unit_row);
    const int k_tile = min(k_tile_ + lane_index() % kScaleBatch, span_.k_tiles - 1);
#pragma unroll 1
    for (int unit = lane_index() / kScaleBatch; unit < units; unit += gpu::kLanes / kScaleBatch) {
      static_cast<float*>(__cvta_shared_to_generic(to - 16 * (1 + unit)))[lane_index() % kScaleBatch] =
          gpu::load_scale(table_.address(span_.weight_rows.group, unit_row(unit), k_tile), table_.dtype);
    }
    __threadfence_block();  // the batch's arrival covers only cp.async
    k_tile_ += kScaleBatch;
  }

 private:
  const gpu::ScaleTable& table_;
  const ScaleSpan& span_;
  ScaleCopier floats_;
  int k_tile_;
};

// Both operands' scales, in any layout. source_row(row) is a tile row's place among the tokens.
template <class Config, class SourceRow>
class AnyScaleCopier {
 public:
  __device__ __forceinline__ AnyScaleCopier(const gpu::Gemm& gemm, const ScaleSpan& span,
                                            SourceRow source_row)
      : epilogue_(gemm.epilogue),
        rows_(span.rows),
        source_row_(source_row),
        tokens_(gemm.token_scales, span.token_group, span.first_k_tile, span.k_tiles),
        weights_(gemm, span) {}

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    if (Config::kGroupScaled || !epilogue_.late_weight_scales) weights_.copy_batch(to, layout);
    if (!epilogue_.late_token_scales) tokens_.copy_batch<16>(to, rows_, source_row_);
  }

 private:
  const gpu::Epilogue& epilogue_;
  const int& rows_;
  SourceRow source_row_;
  ScaleCopier tokens_;
  std::conditional_t<Config::kGroupScaled, GroupScaleCopier<Config>, Fp8ScaleCopier<Config>> weights_;
};

// Those of a weight-only tile, and its zero points.
template <class Config>
class WeightOnlyCopier {
 public:
  template <class SourceRow>
  __device__ __forceinline__ WeightOnlyCopier(const gpu::Gemm& gemm, const ScaleSpan& span, SourceRow)
      : gemm_(gemm), scales_(gemm, span), zeros_(gemm, gemm.zeros, span) {}

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    if (gemm_.weight_scales.data != nullptr) scales_.copy_batch(to, layout.scale_pitch);
    if (info_of(Config::kFormat).zero_point && gemm_.zeros.data != nullptr)
      zeros_.copy_batch(to - Config::kTileN * layout.scale_pitch, layout.zero_pitch);
  }

 private:
  const gpu::Gemm& gemm_;
  GroupScaleCopier<Config> scales_, zeros_;
};

template <class Config, class SourceRow>
using ScaleCopierOf =
    std::conditional_t<Config::kWeightOnly, WeightOnlyCopier<Config>, AnyScaleCopier<Config, SourceRow>>;

// AnyScaleCopier for the usual FP8 scheme, in a third of the instructions: weights in blocks, and up to kRows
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
