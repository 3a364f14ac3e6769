// Sizes that the Hopper kernels and their plan must agree on.
#pragma once

#include "core/problem.hpp"
#include "plan/moe_schedule.hpp"

namespace ng::sm90 {

inline constexpr int kRowStep = 16;      // tile widths are multiples of this
inline constexpr int kNarrowWidth = 64;  // the most rows in an FP8 tile that is not a full one
inline constexpr int kMaxWidth = 144;    // what the accumulator registers hold
inline constexpr int kMathWarps = 8;
inline constexpr int kBlockWarps = kMathWarps + 4;  // in every Hopper kernel
inline constexpr int kBlockThreads = kBlockWarps * 32;
inline constexpr int kSwizzleBytes = 1024;

// ---- The pipeline of a tiled kernel

inline constexpr int kMinStages = 3;
inline constexpr int kMaxStages = 12;
inline constexpr int kPipelineBytes = 256;  // its barriers, with which shared memory starts
inline constexpr int kScaleBatch = 4;       // blocks of K whose scales are loaded at once
inline constexpr int kUnitRows = 16;  // weight rows that share a scale in a stage, unless each has its own
inline constexpr int kRoundBytes = 20992;  // of a stage, that a narrow tile's activations pass through
inline constexpr int kScaleSlots = 3;      // batches in shared memory

constexpr int widest_tile(const View& weights) { return weights.format == NG_INT4 ? kFullRows : kMaxWidth; }

// Whether each weight row has a scale of its own for each block of K.
constexpr bool promotes_by_row(const View& weights) {
  return scales_vary_along_k(weights) && scales_vary_by_row(weights);
}

// A stage is one block of K: weights, then tokens. A batch of scales has four floats for each unit of weight
// rows, last unit first, then for each token; int4 groups of 64 have the units twice. Offsets are from the
// start of shared memory.
struct StageLayout {
  int stages;
  int first_stage, stage_bytes;
  int first_scales, batch_bytes;
  int first_token_scale;
  int unit_shift;  // log2 of the rows in a unit
  int end;
};

constexpr StageLayout stage_layout(int start, int stages, const View& weights, int columns, int width,
                                   int least_bytes = 0) {
  StageLayout layout{};
  layout.stages = stages;
  layout.first_stage = round_up(start, kSwizzleBytes);
  const int bytes = static_cast<int>(bytes_of(weights.format, columns * kScaleBlock)) + width * kScaleBlock;
  layout.stage_bytes = round_up(std::max(bytes, least_bytes), kSwizzleBytes);
  layout.first_scales = layout.first_stage + stages * layout.stage_bytes;
  layout.unit_shift = promotes_by_row(weights) ? 0 : 4;
  const int units = (columns >> layout.unit_shift) * (has_half_groups(weights) ? 2 : 1);
  layout.first_token_scale = layout.first_scales + units * kScaleBatch * 4;
  // An int4 tile reads the scales of all the rows that its registers hold.
  const int tokens = weights.format == NG_INT4 && width > kRowStep ? std::max(width, kNarrowWidth) : width;
  layout.batch_bytes = (tokens + units) * kScaleBatch * 4;
  layout.end = layout.first_scales + kScaleSlots * layout.batch_bytes;
  return layout;
}

// What store_hidden borrows of a stage.
constexpr int activation_bytes(int width) { return width > kRowStep ? kRoundBytes : kRoundBytes / 2; }

// ---- The layer kernel. Shared memory: the control block, the pipeline, then the expert table.

inline constexpr int kControlBytes = 11264;
inline constexpr int kMaxCombineStages = 4;
inline constexpr int kPartialBytes = kTileColumns * 2;  // one pair's bf16 share of a down tile
inline constexpr int kMaxStagePairs = 64;               // in a stage of the combine

// ---- The decode kernels

inline constexpr int kMaxDecodeTokens = 16;
inline constexpr int kMaxDecodePairs = 128;
inline constexpr int kMaxDecodeBlocks = 128;        // of K, in a token
inline constexpr int kMaxDecodeChannels = 1 << 15;  // keeps the up kernel's floating-point division exact
inline constexpr int kMaxColumnGroups = 4;
inline constexpr int kStripRows = 16;
inline constexpr int kStripScaleBytes = kMathWarps * kStripRows * 4;  // of a stage
inline constexpr int kMinStripStages = 3;
inline constexpr int kMaxStripStages = 16;
inline constexpr int kStripControlBytes = 3072;
inline constexpr int kDownVectorBytes = 2 * 32 * kScaleBlock;

constexpr int strip_stage_bytes(ng_format format) {
  return static_cast<int>(bytes_of(format, kMathWarps * kStripRows * kScaleBlock));
}

constexpr int pair_up_shared_bytes(ng_format format, int hidden, int stages) {
  return kStripControlBytes + round_up(hidden, kMathWarps * kScaleBlock) +
         stages * (strip_stage_bytes(format) + kStripScaleBytes);
}

// The warps' sums meet in the stages, which are never smaller than kDownSumBytes.
inline constexpr int kDownSumBytes = 36864;

constexpr int pair_down_shared_bytes(ng_format format, int stages) {
  return kStripControlBytes + kDownVectorBytes +
         std::max(stages * (strip_stage_bytes(format) + kStripScaleBytes), kDownSumBytes);
}

}  // namespace ng::sm90
