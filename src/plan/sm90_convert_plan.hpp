// The plan for many rows of int4 weights. Every M tile of sm90-gemm decodes them again, so here a first
// kernel does that once. They then have a scale for each row and K tile, as the FP8 kernel's tokens may, and
// so that kernel gets the operands swapped.
#pragma once

#include <optional>

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {

struct ConvertPlan {
  int pass_rows = plan::kOpen;  // of weights that are converted at a time, which bounds the workspace

  static constexpr std::string_view kName = "sm90-convert";
  static constexpr auto fields() {
    return std::array{plan::Field<ConvertPlan>{"pass", &ConvertPlan::pass_rows, kFullTileM, 1 << 20}};
  }
};

// Whether it is the fastest or not; nothing if it cannot serve the problem.
std::optional<ConvertPlan> best_convert_plan(const GemmProblem& problem);

// The one that options.plan names, or the best if that beats sm90-gemm.
std::optional<ConvertPlan> choose_convert_plan(const GemmProblem& problem, const Device& device);

// The FP8 GEMM for the weight rows from `first` on, which are its `a`, at `memory`. problem.a is e4m3. The
// result's `out` has the shape of the caller's, and not that of the swapped product.
GemmProblem swapped_pass(const ConvertPlan& plan, const GemmProblem& problem, int64_t first, void* memory);

// In the workspace, after the tokens that the call quantises.
size_t converted_offset(const GemmProblem& problem);
size_t workspace_bytes(const ConvertPlan& plan, const GemmProblem& problem);

}  // namespace ng::sm90
