// The plan for a small dense FP8 GEMM: one kernel, which also quantises the tokens and adds `add`.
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
inline constexpr int kLeanStageBytes = kStripRows * kTileK;

struct LeanPlan {
  int strips = plan::kOpen;    // of sixteen weight rows, that a CTA owns
  int split_k = plan::kOpen;   // warps that share a strip's K
  int stages = plan::kOpen;    // of each warp
  int prefetch = plan::kOpen;  // K tiles that are asked of L2 at once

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
  int weight_scales;        // [warps][stages][16]
  int tokens, token_pitch;  // e4m3
  int token_scales;         // [K tiles][kMaxLeanRows]
  int stored, amaxes;       // of 16-bit tokens: each group of 128 as it came, and its amax
  int end;
};

LeanLayout layout_for(const LeanPlan& plan, const GemmProblem& problem);

// What options.plan names, if it is of this kind; or without options.plan, this kind where it is the fastest.
std::optional<LeanPlan> choose_lean_plan(const GemmProblem& problem, const Device& device);

// The best of this kind, if any can serve the call.
std::optional<LeanPlan> best_lean_plan(const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
