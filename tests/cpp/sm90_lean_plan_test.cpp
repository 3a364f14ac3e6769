// Hopper's plan for small GEMMs.
#include "plan/sm90_lean_plan.hpp"

#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

TEST(LeanPlan, CoversEveryRowWithinTheDevice) {
  for (const Device& device : kDevices) {
    for (const int64_t m : {0, 1, 9, 32}) {
      for (const int64_t n : {0, 1, 2112, 7168, 40'000}) {
        for (const int64_t k : {int64_t{16}, int64_t{7168}, kDeepest}) {
          const GemmProblem problem = gemm_of({m, n, k}, kBf16);
          const auto plan = best_lean_plan(problem, device);
          if (!plan) continue;
          SCOPED_TRACE(describe(problem, device));
          EXPECT_GE(plan->ctas(problem) * plan->strips * kStripRows, n);
          EXPECT_LE(plan->ctas(problem), device.sms);
          EXPECT_LE(plan->warps(), kLeanWarps);
          EXPECT_LE(layout_for(*plan, problem).end, device.shared_bytes);
        }
      }
    }
  }
}

TEST(LeanPlan, IsChosenOnlyForSmallProducts) {
  EXPECT_TRUE(choose_lean_plan(gemm_of({1, 2048, 4096}, kBf16), kH100));
  EXPECT_FALSE(choose_lean_plan(gemm_of({1, 28672, 4096}, kBf16), kH100));
  EXPECT_FALSE(choose_lean_plan(gemm_of({1, 2048, 4096}), kH100));
  GemmProblem taller = gemm_of({8, 2048, 4096}, kBf16);
  EXPECT_FALSE(choose_lean_plan(taller, kH100));
  taller.a_scaling.weight_only = true;
  EXPECT_TRUE(choose_lean_plan(taller, kH100));
  taller.a.rows = 16;
  EXPECT_FALSE(choose_lean_plan(taller, kH100));
  taller.a.dtype = NG_FLOAT16;  // for which the GEMM kernel has no FP8 weights
  EXPECT_TRUE(choose_lean_plan(taller, kH100));
  EXPECT_FALSE(choose_lean_plan(gemm_of({1, 2048, 4096}, kBf16, kMxfp8), kH100));
  EXPECT_FALSE(
      choose_lean_plan(gemm_of({1, 2048, 4096}, kBf16, kPerBlock, {.batch_invariant = true}), kH100));
  EXPECT_FALSE(choose_lean_plan(gemm_of({1, 2048, 4096}, kBf16, kPerBlock, {.plan = "sm90-gemm"}), kH100));
}

TEST(LeanPlan, AForcedOneThatCannotServeIsRefused) {
  const auto force = [](const GemmShape& shape, const char* text) {
    return choose_lean_plan(gemm_of(shape, kBf16, kPerBlock, {.plan = text}), kH100);
  };
  EXPECT_EQ(force({1, 2048, 4096}, "sm90-lean strips=5").value_or(LeanPlan{}).split_k, 3);
  EXPECT_THROW(force({33, 2048, 128}, "sm90-lean"), Error);
  EXPECT_THROW(force({1, 2048, 4096}, "sm90-lean strips=5 split_k=4"), Error);
  EXPECT_THROW(force({1, 7168, 4096}, "sm90-lean strips=1"), Error);
  EXPECT_THROW(force({32, 2048, 7168}, "sm90-lean"), Error);
}

}  // namespace
}  // namespace ng::sm90
