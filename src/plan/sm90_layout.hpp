// Sizes that the Hopper kernels and their plan must agree on.
#pragma once

#include "plan/moe_schedule.hpp"

namespace ng::sm90 {

inline constexpr int kMaxWidth = 144;   // what the accumulator registers hold
inline constexpr int kSplitWidth = 16;  // the only width at which K is split
inline constexpr int kMaxSplits = 8;
inline constexpr int kMaxStages = 6;
inline constexpr int kMathWarps = 8;
inline constexpr int kMaxUnitsPerWarp = 4;  // of a combine ticket

// Shared memory: the control block, the stages, then the expert table.
// A stage is one block of K: weights, tokens, then up to three rows of weight scale x token scale.
inline constexpr int kControlBytes = 4096;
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
inline constexpr int kPartialBytes = kTileColumns * 2;                 // one pair's bf16 share of a down tile
inline constexpr int kSplitSumBytes = kSplitWidth * kTileColumns * 4;  // one kUpPart's FP32 sums
inline constexpr int kScaleBatch = 4;                                  // token scales are loaded four at a time

}  // namespace ng::sm90
