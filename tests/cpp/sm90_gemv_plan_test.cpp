// Hopper's plan for the smallest FP8 GEMMs.
#include "plan/sm90_gemv_plan.hpp"

#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

TEST(GemvPlan, ItsWarpsCoverKExactly) {
  int served = 0;
  for (int64_t k = kTileK; k <= 9000; k += kTileK) {
    const GemmProblem problem = gemm_of({1, 64, k}, kBf16);
    const auto plan = best_gemv_plan(problem, kH100);
    if (!plan) continue;
    SCOPED_TRACE(describe(problem, kH100));
    ++served;
    EXPECT_EQ(plan->warps(problem) * plan->depth * kTileK, k);
    EXPECT_LE(plan->warps(problem), kGemvWarps);
  }
  EXPECT_EQ(served, 16);
}

TEST(GemvPlan, IsChosenOnlyWhereAllOfItsCtasRunAtOnce) {
  const auto depth = [](const GemmProblem& problem) {
    return choose_gemv_plan(problem, kH100).value_or(GemvPlan{0}).depth;
  };
  EXPECT_EQ(depth(gemm_of({1, 5120, 2048}, kBf16)), 1);
  EXPECT_EQ(depth(gemm_of({1, 7168, 2048}, kBf16)), 2);
  EXPECT_EQ(depth(gemm_of({2, 7168, 2048}, kBf16)), 0);
  EXPECT_EQ(depth(gemm_of({1, 6144, 4096}, kBf16)), 0);
  EXPECT_EQ(depth(gemm_of({1, 512, 512}, kBf16, kPerBlock, {.batch_invariant = true})), 0);
  EXPECT_EQ(depth(gemm_of({1, 512, 512}, kBf16, kPerBlock, {.max_sms = 100})), 0);
}

TEST(GemvPlan, AForcedOneThatCannotServeIsRefused) {
  const auto force = [](const GemmShape& shape, const Encoding& tokens, const char* text) {
    return choose_gemv_plan(gemm_of(shape, tokens, kPerBlock, {.plan = text}), kH100);
  };
  EXPECT_TRUE(force({1, 28672, 4096}, kBf16, "sm90-gemv"));
  EXPECT_THROW(force({2, 512, 512}, kBf16, "sm90-gemv"), Error);
  EXPECT_THROW(force({1, 512, 512}, kPerGroup, "sm90-gemv"), Error);
  EXPECT_THROW(force({1, 520, 512}, kBf16, "sm90-gemv"), Error);
  EXPECT_THROW(force({1, 512, 7168}, kBf16, "sm90-gemv depth=1"), Error);
}

}  // namespace
}  // namespace ng::sm90
