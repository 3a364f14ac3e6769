// The plan for an FP8 linear layer of one token, whose weights go from memory straight to registers, all at
// once.
#pragma once

#include <array>
#include <optional>

#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

inline constexpr int kGemvWarps = 32;  // at most

constexpr int gemv_registers(int depth) { return depth == 1 ? 40 : 64; }

struct GemvPlan {
  int depth = plan::kOpen;  // K tiles that a warp takes

  [[nodiscard]] int warps(const GemmProblem& problem) const {
    return static_cast<int>(ceil_div(problem.b.cols, depth * kTileK));
  }

  static constexpr std::string_view kName = "sm90-gemv";
  static constexpr auto fields() {
    return std::array{plan::Field<GemvPlan>{"depth", &GemvPlan::depth, 1, 2}};
  }
};

// Whether it is the fastest or not; nothing if it cannot serve the problem.
std::optional<GemvPlan> best_gemv_plan(const GemmProblem& problem, const Device& device);

// The one that options.plan names, or the best if that beats the other kinds.
std::optional<GemvPlan> choose_gemv_plan(const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
