// Sizes that the Hopper kernels and their plan must agree on.
#pragma once

#include "plan/moe_schedule.hpp"

namespace ng::sm90 {

inline constexpr int kRowStep = 16;      // tile widths are multiples of this
inline constexpr int kNarrowWidth = 64;  // up to here, and past kFullRows, weights are wgmma's M operand
inline constexpr int kMaxWidth = 144;    // what the accumulator registers hold
inline constexpr int kMaxStages = 6;
inline constexpr int kMathWarps = 8;
inline constexpr int kMaxCombineStages = 4;

// Shared memory: the control block, the stages, then the expert table.
// A stage is one block of K: weights, tokens, then up to three rows of weight scale x token scale.
inline constexpr int kControlBytes = 8192;
inline constexpr int kWeightBytes = kTileColumns * kScaleBlock;
inline constexpr int kScaleRows = 3;
inline constexpr int kSwizzleBytes = 1024;

constexpr int stage_bytes(int width) {
  return round_up(kWeightBytes + width * (kScaleBlock + kScaleRows * 4), kSwizzleBytes);
}

constexpr int shared_bytes(int width, int stages, int experts) {
  return kControlBytes + stages * stage_bytes(width) + 2 * (experts + 1) * 4;
}

// Global memory.
inline constexpr int kPartialBytes = kTileColumns * 2;            // one pair's bf16 share of a down tile
inline constexpr int kStagePairs = kWeightBytes / kPartialBytes;  // in a stage of the combine
inline constexpr int kScaleBatch = 4;                             // token scales are loaded four at a time

// ---- The decode kernels

inline constexpr int kMaxDecodeTokens = 16;
inline constexpr int kMaxDecodePairs = 128;
inline constexpr int kMaxDecodeBlocks = 128;        // of K, in a token
inline constexpr int kMaxDecodeChannels = 1 << 15;  // keeps the up kernel's floating-point division exact
inline constexpr int kMaxColumnGroups = 4;
inline constexpr int kStripRows = 16;
inline constexpr int kStripBytes = kStripRows * kScaleBlock;
inline constexpr int kStripStageBytes = kMathWarps * kStripBytes;
inline constexpr int kMinStripStages = 3;
inline constexpr int kMaxStripStages = 10;
inline constexpr int kStripControlBytes = 3072;
inline constexpr int kDownVectorBytes = 2 * 32 * kScaleBlock;

constexpr int pair_up_shared_bytes(int hidden, int stages) {
  return kStripControlBytes + round_up(hidden, kMathWarps * kScaleBlock) + stages * kStripStageBytes;
}

constexpr int pair_down_shared_bytes(int stages) {
  return kStripControlBytes + kDownVectorBytes + stages * kStripStageBytes;
}

}  // namespace ng::sm90
