// The warps that fill the stages with a CTA's share of the GEMM, one K tile at a time. They run
// ahead of the maths, into the next tiles, and each stage's header says what the stage holds.
#pragma once

#include "cuda/portable/scales.cuh"

namespace ng::portable {

// One thread's share of a tile's weights. Zeros stand in for what lies past K.
template <class Traits>
class WeightCopier {
 public:
  __device__ __forceinline__ WeightCopier(const Params& params, const Tile& tile) {
    const Operand& weights = params.weights;
    const uint8_t* first = weights.at(tile.group) + producer_index() % kLanes * 16;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const uint32_t row = tile.weight_row(params, tile_row_of(copy * kRows + producer_index() / kLanes));
      sources_[copy] = first + row * weights.row_bytes;
    }
  }

  __device__ __forceinline__ void copy(const Params& params, uint32_t stage, int k_tile) const {
    constexpr StageOffsets kOffsets = offsets_of<Traits>();
    const int lane = producer_index() % kLanes, left = params.gemm.k - k_tile * kTileK;
    const uint32_t to =
        stage + kOffsets.weights + swizzled<Traits::kRowBytes>(producer_index() / kLanes, lane * 16);
    const int bytes = lane * (kTileK / kLanes) < left ? 16 : 0;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      ptx::cp_async_16(to + copy * kProducerThreads * 16, sources_[copy] + k_tile * Traits::kRowBytes, bytes);
  }

 private:
  static constexpr int kLanes = Traits::kRowBytes / 16;    // in a row
  static constexpr int kRows = kProducerThreads / kLanes;  // at once
  static constexpr int kCopies = kTileN / kRows;

  const uint8_t* sources_[kCopies];
};

// The same for tokens. A stage's rows past the tile's last keep stale bytes, which reach no result.
template <class Traits, int kTileM>
class TokenCopier {
 public:
  __device__ __forceinline__ TokenCopier(const Params& params, const Tile& tile) : rows_(tile.rows) {
    const Operand& tokens = params.tokens;
    const auto token_of = [&](int row) -> uint32_t {
      const int live_row = tile.first_row + min(row, tile.rows - 1);
      return params.row_tokens == nullptr ? live_row : params.first_token + params.row_tokens[live_row];
    };
    const uint8_t* first = tokens.at(tile.token_group(params)) + producer_index() % kLanes * 16;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      sources_[copy] = first + token_of(copy * kRows + producer_index() / kLanes) * tokens.row_bytes;
    scale_ =
        params.gemm.token_scales.at(tile.token_group(params), static_cast<int>(token_of(producer_index())));
  }

  __device__ __forceinline__ void copy(const Params& params, uint32_t stage, int k_tile) const {
    constexpr StageOffsets kOffsets = offsets_of<Traits>();
    const int lane = producer_index() % kLanes, row = producer_index() / kLanes;
    const uint32_t to = stage + kOffsets.tokens + swizzled<kRowBytes>(row, lane * 16);
#pragma unroll
    for (int line = 0; line < kRowBytes; line += kLanes * 16) {
      const int bytes = k_tile * kTileK + (line + lane * 16) / (kRowBytes / kTileK) < params.gemm.k ? 16 : 0;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        if (copy * kRows + row < rows_)
          ptx::cp_async_16(to + copy * kRows * kRowBytes + line, sources_[copy] + k_tile * kRowBytes + line,
                           bytes);
      }
    }
    if (!kWeightOnly<Traits> && producer_index() < rows_)
      ptx::cp_async_4(stage + kOffsets.token_scales + producer_index() * 4,
                      scale_ + k_tile * params.gemm.token_scales.k_stride);
  }

 private:
  static constexpr int kRowBytes = token_bytes_of(Traits::kMma);
  static constexpr int kLanes = 8;
  static constexpr int kRows = kProducerThreads / kLanes;
  static constexpr int kCopies = kTileM / kRows;

  int rows_;
  const uint8_t* sources_[kCopies];
  const float* scale_;
};

// A unit is one part of one tile. They are dealt out in turn.
template <class Traits>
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
    with_tile_m(tile.rows, [&]<int kTileM>(TileM<kTileM>) {
      const TokenCopier<Traits, kTileM> tokens(params, tile);
#pragma unroll 1
      for (const int halves = params.gemm.epilogue.gated() ? 2 : 1; tile.half != halves; ++tile.half) {
        const WeightCopier<Traits> weights(params, tile);
        const WeightScales<Traits> scales(params, tile);
#pragma unroll 1
        for (int k_tile = range.first; k_tile < range.first + range.count; ++k_tile) {
          stage.wait_empty();
          weights.copy(params, stage.address(), k_tile);
          tokens.copy(params, stage.address(), k_tile);
          scales.copy(params, stage, k_tile);
          tile.ends = k_tile + 1 == range.first + range.count ? 1 : 0;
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
