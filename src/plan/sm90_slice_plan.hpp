// The plan for a small dense FP8 GEMM whose CTAs each hold their whole slice of it in shared memory.
#pragma once

#include <array>
#include <optional>

#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

inline constexpr int kSliceRowsA = 64;      // of an MMA's A operand
inline constexpr int kSliceWarpgroups = 4;  // that share a CTA's K tiles
inline constexpr int kMaxSliceKTiles = 32;
inline constexpr int kSliceControlBytes = 384;

struct SliceKernel {
  int rows_b;
  bool swap_ab;  // the weights are A
};

// The first that holds a call's tokens and a CTA's weight rows serves it.
inline constexpr std::array<SliceKernel, 6> kSliceKernels{
    {{8, true}, {16, true}, {32, true}, {16, false}, {32, false}, {48, false}}};

struct SlicePlan {
  int tile_n = plan::kOpen;   // weight rows that a CTA owns
  int split_k = plan::kOpen;  // CTAs that share their K

  [[nodiscard]] int64_t ctas(const GemmProblem& problem) const {
    return ceil_div(problem.b.rows, tile_n) * split_k;
  }

  static constexpr std::string_view kName = "sm90-slices";
  static constexpr auto fields() {
    using Field = plan::Field<SlicePlan>;
    return std::array{Field{"tile_n", &SlicePlan::tile_n, 8, kSliceRowsA},
                      Field{"split_k", &SlicePlan::split_k, 1, 2}};
  }
};

// Shared memory starts with the barriers, the bias and the scales.
struct SliceLayout {
  int k_tiles;  // of a CTA, at most
  int strips;   // of A
  int weights;  // of the first K tile, whose tokens follow
  int k_tile_bytes;
  int end;
};

// Its place in kSliceKernels, or the table's size.
size_t kernel_for(const SlicePlan& plan, const GemmProblem& problem);

SliceLayout layout_for(const SlicePlan& plan, const GemmProblem& problem);
size_t workspace_bytes(const SlicePlan& plan, const GemmProblem& problem);

// Whether it is the fastest or not; nothing if it cannot serve the problem.
std::optional<SlicePlan> best_slice_plan(const GemmProblem& problem, const Device& device);

// The one that options.plan names, or the best if that beats the GEMM kernel.
std::optional<SlicePlan> choose_slice_plan(const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
