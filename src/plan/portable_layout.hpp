// The portable kernels, and the sizes that they and their plans must agree on.
#pragma once

#include <array>

#include "plan/kernel_kind.hpp"
#include "plan/tiles.hpp"

namespace ng::portable {

// The table of portable kernels, each with every feature.
inline constexpr auto kKernels = [] {
  using enum WeightFormat;
  using enum MmaType;
  // clang-format off
  return std::to_array<KernelKind>({
      {kFp8,      kE4m3},
      {kInt4G128, kE4m3},
      {kInt4G64,  kE4m3},
      {kInt4G32,  kE4m3}, {kInt4G32, kBfloat16}, {kInt4G32, kFloat16},
      {kMxfp8,    kE4m3}, {kMxfp8,   kBfloat16}, {kMxfp8,   kFloat16},
      {kMxfp4,    kE4m3}, {kMxfp4,   kBfloat16}, {kMxfp4,   kFloat16},
                          {kNvfp4,   kBfloat16}, {kNvfp4,   kFloat16},
                          {kInt8,    kBfloat16}, {kInt8,    kFloat16},
  });
  // clang-format on
}();

inline constexpr int kConsumerThreads = 256;
inline constexpr int kProducerThreads = 128;
inline constexpr int kTileN = 128;
inline constexpr int kMaxTileM = 128;
inline constexpr int kMaxGatedTileM = 64;  // registers must also hold the activations of its first half
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplitK = 32;

// Shared memory: the control block, the stages, then the group table. A stage is one K tile: weight
// scales as FP32 (a set for each promotion), token scales, weights, then tokens. Weight-only kernels have no
// token scales, but may have a word that decoding needs beside each weight scale.
inline constexpr int kControlBytes = 1664;
inline constexpr int kScaleSetBytes = kTileN * 4;

constexpr int token_bytes_of(MmaType mma) { return mma == MmaType::kE4m3 ? kTileK : 2 * kTileK; }

struct StageOffsets {
  int decoding_words, token_scales, weights, tokens;

  constexpr explicit StageOffsets(KernelKind kind) {
    const FormatInfo info = info_of(kind.format);
    const bool weight_only = kind.weight_only();
    decoding_words =
        (weight_only ? kTileK / kWeightOnlyGroupK : scales_in_k_tile(kind.format)) * kScaleSetBytes;
    token_scales =
        weight_only && (info.zero_point || info.global_scale) ? 2 * decoding_words : decoding_words;
    weights = token_scales + (weight_only ? 0 : kMaxTileM * 4);
    tokens = weights + kTileN * row_bytes_of(kind.format);
  }
};

struct Layout {
  int stages, stage_bytes;
  int group_table;
  int end;
};

constexpr Layout layout_for(const GemmProblem& problem, int tile_m, int stages) {
  const StageOffsets offsets(kind_for(problem));
  const int stage_bytes = offsets.tokens + tile_m * token_bytes_of(problem.mma_type());
  const int group_table = kControlBytes + stages * stage_bytes;
  return {stages, stage_bytes, group_table, group_table + 2 * static_cast<int>(problem.b.groups + 1) * 4};
}

}  // namespace ng::portable
