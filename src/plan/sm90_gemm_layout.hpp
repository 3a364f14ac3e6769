// A product kernel's shared memory: the control block, a spare chunk for each math warp, the pipeline, the
// factors, then the group table.
#pragma once

#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

inline constexpr int kGemmControlBytes = 1024;
inline constexpr int kAtStart = 1 << 20;  // as a handover
inline constexpr int kTicketBytes = 256;  // of the workspace
inline constexpr int kFactorSlots = 2;
inline constexpr int kFactorBytes = (2 * kTileColumns + kMaxWidth) * 4;
inline constexpr int kChunkRowBytes = 128;
inline constexpr int kChunkBytes = 16 * kChunkRowBytes;  // of a warp's output, on its way to memory

// Scales that are applied after the last block of K, or a bias.
constexpr bool has_factors(const GemmProblem& problem) {
  return !scales_vary_along_k(problem.a) || !scales_vary_along_k(problem.b) || problem.bias.present();
}

struct GemmLayout {
  StageLayout stages;
  int first_factors;
  int group_table;
  int end;
};

}  // namespace ng::sm90
