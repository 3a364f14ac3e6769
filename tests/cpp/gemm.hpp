// An ng_gemm call with everything it points to, run through the C ABI on the CPU.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/problem.hpp"
#include "host_tensor.hpp"

namespace ng::test {

inline constexpr std::array kGroupings{Grouping::kNone, Grouping::kOffsets, Grouping::kBands,
                                       Grouping::kCounts};

struct GemmShape {
  int64_t m = 2, n = 128, k = 128;  // with counts, m is the rows of each group
  Encoding a = kPerGroup, b = kPerBlock;
  ng_format out = NG_BFLOAT16;
  Grouping grouping = Grouping::kNone;
  int64_t groups = 2;  // if there is a grouping
};

struct Gemm {
  // Every element and scale is 1, so a live row is K in every column. Offsets and bands give every row to
  // group 0, and counts are full. The output starts as NaN.
  explicit Gemm(const GemmShape& sizes = {});
  Gemm(const Gemm&) = delete;
  Gemm& operator=(const Gemm&) = delete;

  void randomize(unsigned seed);

  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_gemm_workspace, ng_gemm); }
  [[nodiscard]] std::vector<std::string> plans() const { return plans_of(args, ng_gemm_plans); }

  GemmShape shape;
  HostTensor a, b, groups, out;
  ng_options options{.size = sizeof(ng_options)};
  ng_gemm_args args;
};

}  // namespace ng::test
