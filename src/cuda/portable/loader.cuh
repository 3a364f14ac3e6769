// Fills the stages with a block's share of the product, one block of K at a time. It runs ahead of the maths,
// into the next tiles, and each stage's header says what the stage holds. Every thread copies.
#pragma once

#include "cuda/portable/stage.cuh"
#include "cuda/ptx/copy.cuh"

namespace ng::portable {

template <class Weights>
class Loader {
 public:
  __device__ __forceinline__ explicit Loader(const Params& params)
      : params_(params), tiles_(params), unit_(static_cast<int>(blockIdx.x - gridDim.x)) {
    next_unit();
  }

  // The copies form one cp.async group, which is empty once the work has ended.
  __device__ __forceinline__ void fill(uint8_t* stage) {
    tile_.ends = block_ + 1 == end_block_ ? 1 : 0;
    if (gpu::thread_index() == 0) *reinterpret_cast<Tile*>(stage) = tile_;
    if (tile_.rows > 0) copy_block(ptx::shared_address(stage));
    ptx::cp_async_commit_group();
    if (tile_.rows == 0 || ++block_ < end_block_) return;
    if (params_.gated && tile_.half == 0) {
      tile_.half = 1;
      start_weights();
    } else {
      next_unit();
    }
  }

 private:
  static constexpr int kWeightLanes = Weights::kRowBytes / 16, kTokenLanes = kScaleBlock / 16;  // in a row
  static constexpr int kWeightRows = kThreads / kWeightLanes, kTokenRows = kThreads / kTokenLanes;  // at once
  static constexpr int kWeightCopies = kColumns / kWeightRows, kTokenCopies = kMaxWidth / kTokenRows;

  // A unit is one part of one tile. They are dealt out in turn.
  __device__ __forceinline__ void next_unit() {
    do {
      unit_ += static_cast<int>(gridDim.x);
      const int index = params_.schedule.first_tile(unit_);
      if (index >= tiles_.count()) {
        tile_.rows = 0;
        return;
      }
      tile_ = tiles_[index];
    } while (tile_.group < 0);
    start_tokens();
    start_weights();
  }

  __device__ __forceinline__ void start_tokens() {
    const auto token_of = [&](unsigned row) {
      const int live_row = tile_.first_row + min(static_cast<int>(row), tile_.rows - 1);
      return params_.row_tokens == nullptr ? live_row : params_.first_token + params_.row_tokens[live_row];
    };
#pragma unroll
    for (int copy = 0; copy < kTokenCopies; ++copy)
      token_rows_[copy] = token_of(copy * kTokenRows + gpu::thread_index() / kTokenLanes);
    if (gpu::thread_index() >= kColumns)
      scale_ = params_.tokens.scales.at(tile_.token_group(params_), token_of(gpu::thread_index() - kColumns));
  }

  __device__ __forceinline__ void start_weights() {
    const KRange range = params_.schedule.k_range(unit_);
    tile_.part = range.part;
    block_ = range.first;
    end_block_ = range.first + range.blocks;
#pragma unroll
    for (int copy = 0; copy < kWeightCopies; ++copy) {
      const int row = tile_row_of(copy * kWeightRows + static_cast<int>(gpu::thread_index() / kWeightLanes));
      weight_rows_[copy] = tile_.weight_row(params_, row);
    }
    if (gpu::thread_index() < kColumns)
      scale_ = params_.weights.scales.at(tile_.group,
                                         tile_.weight_row(params_, static_cast<int>(gpu::thread_index())));
  }

  // Zeros stand in for what lies past K. Rows past the tile's last keep stale bytes, which reach no result.
  __device__ __forceinline__ void copy_block(uint32_t stage) const {
    constexpr StageOffsets kOffsets = offsets_of<Weights>();
    const int thread = static_cast<int>(gpu::thread_index());
    const int left = params_.k - block_ * kScaleBlock;

    const int weight_lane = thread % kWeightLanes;
    const uint8_t* weight_start =
        params_.weights.at(tile_.group) + (block_ * Weights::kRowBytes + weight_lane * 16);
    const int weight_bytes = weight_lane * (kScaleBlock / kWeightLanes) < left ? 16 : 0;
    const uint32_t weights =
        stage + kOffsets.weights + swizzled<Weights::kRowBytes>(thread / kWeightLanes, weight_lane * 16);
#pragma unroll
    for (int copy = 0; copy < kWeightCopies; ++copy)
      ptx::cp_async_16(weights + copy * kThreads * 16,
                       weight_start + weight_rows_[copy] * params_.weights.row_bytes, weight_bytes);

    const int token_lane = thread % kTokenLanes;
    const uint8_t* token_start =
        params_.tokens.at(tile_.token_group(params_)) + (block_ * kScaleBlock + token_lane * 16);
    const int token_bytes = token_lane * 16 < left ? 16 : 0;
    const uint32_t tokens =
        stage + kOffsets.tokens + swizzled<kScaleBlock>(thread / kTokenLanes, token_lane * 16);
#pragma unroll
    for (int copy = 0; copy < kTokenCopies; ++copy) {
      if (copy * kTokenRows + thread / kTokenLanes < tile_.rows)
        ptx::cp_async_16(tokens + copy * kThreads * 16,
                         token_start + token_rows_[copy] * params_.tokens.row_bytes, token_bytes);
    }

    if (thread < kColumns) {
#pragma unroll
      for (int set = 0; set < Weights::kScaleSets; ++set) {
        ptx::cp_async_4(stage + kOffsets.weight_scales + set * kScaleSetBytes + thread * 4,
                        scale_ + (block_ * Weights::kScaleSets + set) * params_.weights.scales.k_stride,
                        set * kScaleBlock / Weights::kScaleSets < left ? 4 : 0);
      }
    } else if (thread - kColumns < tile_.rows) {
      ptx::cp_async_4(stage + kOffsets.token_scales + (thread - kColumns) * 4,
                      scale_ + block_ * params_.tokens.scales.k_stride);
    }
  }

  const Params& params_;
  const Tiles tiles_;
  int unit_;
  Tile tile_{};
  int block_ = 0, end_block_ = 0;
  uint32_t weight_rows_[kWeightCopies], token_rows_[kTokenCopies];
  const float* scale_;  // of a weight row in the first half of the threads, and of a token in the second
};

}  // namespace ng::portable
