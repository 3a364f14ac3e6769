// Sizes that the portable kernels and their plans must agree on.
#pragma once

#include "core/problem.hpp"

namespace ng::portable {

inline constexpr int kThreads = 256;
inline constexpr int kColumns = 128;  // weight rows in a tile
inline constexpr int kRowStep = 16;   // the narrowest tile
inline constexpr int kMaxWidth = 128;
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplit = 32;

// Shared memory: the epilogue's scratch, the stages, then the group table. A stage is one block of K: its
// header, weight scales (two sets for groups of 64), token scales, weights, then tokens.
inline constexpr int kScratchBytes = 4 * kMaxWidth * 4;
inline constexpr int kHeaderBytes = 128;
inline constexpr int kScaleSetBytes = kColumns * 4;

struct StageOffsets {
  int weight_scales, token_scales, weights, tokens;

  constexpr StageOffsets(int weight_row_bytes, int scale_sets)
      : weight_scales(kHeaderBytes),
        token_scales(weight_scales + scale_sets * kScaleSetBytes),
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
  Layout layout{.stages = stages, .stage_bytes = offsets.tokens + width * kScaleBlock};
  layout.group_table = kScratchBytes + stages * layout.stage_bytes;
  layout.end = layout.group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4;
  return layout;
}

}  // namespace ng::portable
