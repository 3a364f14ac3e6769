// The warps that fill the stages with a block's share of the product, one block of K at a time. They run
// ahead of the maths, into the next tiles, and each stage's header says what the stage holds.
#pragma once

#include "cuda/portable/stage.cuh"
#include "cuda/ptx/copy.cuh"

namespace ng::portable {

static_assert(kLoaderThreads == kColumns && kLoaderThreads == kMaxWidth, "a thread copies one row's scales");

__device__ __forceinline__ int loader_index() { return static_cast<int>(threadIdx.x) - kMathThreads; }

// One thread's share of a tile's weights, and the scales of one row. Zeros stand in for what lies past K.
template <class Weights>
class WeightCopier {
 public:
  __device__ __forceinline__ WeightCopier(const Params& params, const Tile& tile) {
    const Operand& weights = params.weights;
    const uint8_t* first = weights.at(tile.group) + loader_index() % kLanes * 16;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const uint32_t row = tile.weight_row(params, tile_row_of(copy * kRows + loader_index() / kLanes));
      sources_[copy] = first + row * weights.row_bytes;
    }
    scale_ = weights.scales.at(tile.group, tile.weight_row(params, loader_index()));
  }

  __device__ __forceinline__ void copy(const Params& params, uint32_t stage, int block) const {
    constexpr StageOffsets kOffsets = offsets_of<Weights>();
    const int lane = loader_index() % kLanes, left = params.k - block * kScaleBlock;
    const uint32_t to =
        stage + kOffsets.weights + swizzled<Weights::kRowBytes>(loader_index() / kLanes, lane * 16);
    const int bytes = lane * (kScaleBlock / kLanes) < left ? 16 : 0;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      ptx::cp_async_16(to + copy * kLoaderThreads * 16, sources_[copy] + block * Weights::kRowBytes, bytes);
#pragma unroll
    for (int set = 0; set < Weights::kScaleSets; ++set) {
      ptx::cp_async_4(stage + set * kScaleSetBytes + loader_index() * 4,
                      scale_ + (block * Weights::kScaleSets + set) * params.weights.scales.k_stride,
                      set * kScaleBlock / Weights::kScaleSets < left ? 4 : 0);
    }
  }

 private:
  static constexpr int kLanes = Weights::kRowBytes / 16;  // in a row
  static constexpr int kRows = kLoaderThreads / kLanes;   // at once
  static constexpr int kCopies = kColumns / kRows;

  const uint8_t* sources_[kCopies];
  const float* scale_;
};

// The same for tokens. A stage's rows past the tile's last keep stale bytes, which reach no result.
template <class Weights, int kWidth>
class TokenCopier {
 public:
  __device__ __forceinline__ TokenCopier(const Params& params, const Tile& tile) : rows_(tile.rows) {
    const Operand& tokens = params.tokens;
    const auto token_of = [&](int row) -> uint32_t {
      const int live_row = tile.first_row + min(row, tile.rows - 1);
      return params.row_tokens == nullptr ? live_row : params.first_token + params.row_tokens[live_row];
    };
    const uint8_t* first = tokens.at(tile.token_group(params)) + loader_index() % kLanes * 16;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      sources_[copy] = first + token_of(copy * kRows + loader_index() / kLanes) * tokens.row_bytes;
    scale_ = tokens.scales.at(tile.token_group(params), static_cast<int>(token_of(loader_index())));
  }

  __device__ __forceinline__ void copy(const Params& params, uint32_t stage, int block) const {
    constexpr StageOffsets kOffsets = offsets_of<Weights>();
    const int lane = loader_index() % kLanes, row = loader_index() / kLanes;
    const uint32_t to = stage + kOffsets.tokens + swizzled<kScaleBlock>(row, lane * 16);
    const int bytes = block * kScaleBlock + lane * 16 < params.k ? 16 : 0;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      if (copy * kRows + row < rows_)
        ptx::cp_async_16(to + copy * kLoaderThreads * 16, sources_[copy] + block * kScaleBlock, bytes);
    }
    if (loader_index() < rows_)
      ptx::cp_async_4(stage + kOffsets.token_scales + loader_index() * 4,
                      scale_ + block * params.tokens.scales.k_stride);
  }

 private:
  static constexpr int kLanes = kScaleBlock / 16;
  static constexpr int kRows = kLoaderThreads / kLanes;
  static constexpr int kCopies = kWidth / kRows;

  int rows_;
  const uint8_t* sources_[kCopies];
  const float* scale_;
};

// A unit is one part of one tile. They are dealt out in turn.
template <class Weights>
__device__ __forceinline__ void load_tiles(const Params& params, const Tiles& tiles) {
  const GemmSchedule& schedule = params.schedule;
  Stage stage(params.layout);
#pragma unroll 1
  for (int unit = static_cast<int>(blockIdx.x); schedule.first_tile(unit) < tiles.count();
       unit += static_cast<int>(gridDim.x)) {
    Tile tile = tiles[schedule.first_tile(unit)];
    if (tile.group < 0) continue;
    const KRange range = schedule.k_range(unit);
    tile.part = range.part;
    with_width(tile.rows, [&]<int kWidth>(Width<kWidth>) {
      const TokenCopier<Weights, kWidth> tokens(params, tile);
#pragma unroll 1
      for (const int halves = params.gated ? 2 : 1; tile.half != halves; ++tile.half) {
        const WeightCopier<Weights> weights(params, tile);
#pragma unroll 1
        for (int block = range.first; block < range.first + range.blocks; ++block) {
          stage.wait_empty();
          weights.copy(params, stage.address(), block);
          tokens.copy(params, stage.address(), block);
          tile.ends = block + 1 == range.first + range.blocks ? 1 : 0;
          stage.publish(tile);
        }
      }
    });
  }
  stage.wait_empty();
  stage.publish({});
  ptx::cp_async_wait_all();
}

}  // namespace ng::portable
