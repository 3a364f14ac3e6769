// The plan for a small dense GEMM: one kernel, which also quantises the tokens and adds `add`.
#pragma once

#include <array>
#include <optional>

#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

inline constexpr int kLeanWarps = 16;
inline constexpr int kLeanStepM = 8;  // tokens in one MMA
inline constexpr int kMaxLeanRows = 32;
inline constexpr int kMaxLeanStages = 4;
inline constexpr int kLeanRowBytes = 128;  // of weights in a stage
inline constexpr int kLeanStageBytes = kStripRows * kLeanRowBytes;

struct LeanKernel {
  WeightFormat format;
  MmaType tokens;
  int rows;  // at most
};

// The table of lean kernels, the fewest rows first.
inline constexpr auto kLeanKernels = [] {
  using enum WeightFormat;
  std::array<LeanKernel, 35> table{};
  size_t count = 0;
  for (const WeightFormat format : {kFp8, kInt4G128, kInt4G64, kInt4G32, kMxfp4, kNvfp4}) {
    for (const MmaType tokens : {MmaType::kE4m3, MmaType::kBfloat16, MmaType::kFloat16}) {
      if (!info_of(format).mma_types.has(tokens)) continue;
      for (const int rows : {kLeanStepM, 2 * kLeanStepM}) table.at(count++) = {format, tokens, rows};
    }
  }
  table.at(count) = {kFp8, MmaType::kE4m3, kMaxLeanRows};
  return table;
}();

constexpr int lean_stage_k(WeightFormat format) { return kLeanRowBytes * 8 / info_of(format).bits; }

struct LeanPlan {
  int strips = plan::kOpen;    // of sixteen weight rows, that a CTA owns
  int split_k = plan::kOpen;   // warps that share a strip's K
  int stages = plan::kOpen;    // of each warp
  int prefetch = plan::kOpen;  // stages of each strip that are asked of L2 at once

  size_t kernel = 0;  // in kLeanKernels

  [[nodiscard]] int warps() const { return strips * split_k; }
  [[nodiscard]] int64_t ctas(const GemmProblem& problem) const {
    return ceil_div(problem.b.rows, strips * kStripRows);
  }

  static constexpr std::string_view kName = "sm90-lean";
  static constexpr auto fields() {
    using Field = plan::Field<LeanPlan>;
    return std::array{Field{"strips", &LeanPlan::strips, 1, kLeanWarps},
                      Field{"split_k", &LeanPlan::split_k, 1, kLeanWarps},
                      Field{"stages", &LeanPlan::stages, 1, kMaxLeanStages},
                      Field{"prefetch", &LeanPlan::prefetch, 0, 1024}};
  }
};

// Shared memory starts with each warp's stages. These are the offsets of what follows.
struct LeanLayout {
  int k_tiles;              // of a token, which is padded to whole stages
  int tokens, token_pitch;  // as the MMAs read them
  int token_scales;         // [K tiles][kMaxLeanRows]
  int stored, amaxes;       // of tokens to quantise: each group of 128 as it came, and its amax
  int scales,
      scale_pitch;  // the aligned words around each weight row's scales, then zeros up to a whole stage's
  int zeros, zero_pitch;  // and around its zero points
  int end;
};

LeanLayout layout_for(const LeanPlan& plan, const GemmProblem& problem);

// What options.plan names, if it is of this kind; or without options.plan, this kind where it is the fastest.
std::optional<LeanPlan> choose_lean_plan(const GemmProblem& problem, const Device& device);

// The best of this kind, if any can serve the call.
std::optional<LeanPlan> best_lean_plan(const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
