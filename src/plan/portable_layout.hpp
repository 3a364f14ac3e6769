// The portable kernels, and the sizes that they and their plans must agree on.
#pragma once

#include <array>

#include "core/problem.hpp"
#include "plan/tiles.hpp"

namespace ng::portable {

// The table of portable kernels: one for each of these formats, with every feature.
inline constexpr std::array kKernels{WeightFormat::kFp8, WeightFormat::kInt4G128, WeightFormat::kInt4G64};

inline constexpr int kConsumerThreads = 256;
inline constexpr int kProducerThreads = 128;
inline constexpr int kTileN = 128;
inline constexpr int kMaxTileM = 128;
inline constexpr int kMaxGatedTileM = 64;  // registers must also hold the activations of its first half
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplitK = 32;

// Shared memory: the control block, the stages, then the group table. A stage is one K tile: weight
// scales (a set for each group of K), token scales, weights, then tokens.
inline constexpr int kControlBytes = 1664;
inline constexpr int kScaleSetBytes = kTileN * 4;

struct StageOffsets {
  int token_scales, weights, tokens;

  constexpr explicit StageOffsets(WeightFormat format)
      : token_scales(scales_in_k_tile(format) * kScaleSetBytes),
        weights(token_scales + kMaxTileM * 4),
        tokens(weights + kTileN * row_bytes_of(format)) {}
};

struct Layout {
  int stages, stage_bytes;
  int group_table;
  int end;
};

constexpr Layout layout_for(const GemmProblem& problem, int tile_m, int stages) {
  const StageOffsets offsets(problem.b.format);
  const int stage_bytes = offsets.tokens + tile_m * kTokenBytes;
  const int group_table = kControlBytes + stages * stage_bytes;
  return {stages, stage_bytes, group_table, group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4};
}

}  // namespace ng::portable
