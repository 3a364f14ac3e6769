// Sizes that the portable kernels and their plans must agree on.
#pragma once

#include "core/problem.hpp"

namespace ng::portable {

inline constexpr int kMathThreads = 256;
inline constexpr int kLoaderThreads = 128;
inline constexpr int kColumns = 128;  // weight rows in a tile
inline constexpr int kRowStep = 16;   // the narrowest tile
inline constexpr int kMaxWidth = 128;
inline constexpr int kMaxGatedWidth = 64;  // registers must also hold the activations of its first half
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplit = 32;

// Shared memory: the control block, the stages, then the group table. A stage is one block of K: weight
// scales (two sets for groups of 64), token scales, weights, then tokens.
inline constexpr int kControlBytes = 1664;
inline constexpr int kScaleSetBytes = kColumns * 4;

struct StageOffsets {
  int token_scales, weights, tokens;

  constexpr StageOffsets(int weight_row_bytes, int scale_sets)
      : token_scales(scale_sets * kScaleSetBytes),
        weights(token_scales + kMaxWidth * 4),
        tokens(weights + kColumns * weight_row_bytes) {}
};

struct Layout {
  int stages, stage_bytes;
  int group_table;
  int end;
};

constexpr Layout layout_for(const GemmProblem& problem, int width, int stages) {
  const StageOffsets offsets(static_cast<int>(bytes_of(problem.b.format, kScaleBlock)),
                             has_half_groups(problem.b) ? 2 : 1);
  const int stage_bytes = offsets.tokens + width * kScaleBlock;
  const int group_table = kControlBytes + stages * stage_bytes;
  return {stages, stage_bytes, group_table, group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4};
}

}  // namespace ng::portable
