// Hopper's plan for many rows of int4 weights.
#include "plan/sm90_convert_plan.hpp"

#include "plan/activations.hpp"
#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

GemmProblem int4_gemm(const GemmShape& shape, const Options& options = {}) {
  GemmProblem problem = gemm_of(shape, kBf16, kInt4By128, options);
  problem.out = {.dtype = NG_BFLOAT16, .rows = shape.m, .cols = shape.n, .row_stride = shape.n};
  return problem;
}

TEST(ConvertPlan, KeepsThePromisedWorkspaceAndHasAKernelForEachPass) {
  for (const Device& device : kDevices) {
    for (const int64_t n : {8, 4096, 28672, 152'064}) {
      for (const int64_t k : {256, 640, 7168, 131'072}) {
        const GemmProblem problem = int4_gemm({3000, n, k});
        SCOPED_TRACE(describe(problem, device));
        const ConvertPlan plan = best_convert_plan(problem).value_or(ConvertPlan{0});
        ASSERT_GT(plan.pass_rows, 0);
        EXPECT_LE(workspace_bytes(plan, problem),
                  plan::input_bytes(problem.a, problem.a_scaling) + 32'000'000);
        const int64_t last = (n - 1) / plan.pass_rows * plan.pass_rows;
        for (const int64_t first : {int64_t{0}, last}) {
          const GemmProblem pass = swapped_pass(plan, plan::as_quantized(problem), first, nullptr);
          EXPECT_EQ(first + pass.a.rows, first == last ? n : plan.pass_rows);
          EXPECT_TRUE(choose_transposed_plan(pass, device).kernel->has(kTransposed));
        }
      }
    }
  }
}

TEST(ConvertPlan, IsChosenOnlyForManyRows) {
  EXPECT_TRUE(choose_convert_plan(int4_gemm({8192, 4096, 7168}), kH100));
  EXPECT_FALSE(choose_convert_plan(int4_gemm({1024, 28672, 4096}), kH100));
  EXPECT_FALSE(choose_convert_plan(int4_gemm({8192, 4096, 7168}, {.plan = "sm90-gemm"}), kH100));
}

TEST(ConvertPlan, DoesNotDependOnWhereTheOutputStarts) {
  alignas(16) std::array<std::byte, 16> memory{};
  GemmProblem problem = int4_gemm({8192, 4096, 7168});
  problem.out.data = &memory.at(8);
  EXPECT_TRUE(choose_convert_plan(problem, kH100));
}

TEST(ConvertPlan, AForcedOneThatCannotServeIsRefused) {
  const auto force = [](const GemmShape& shape, const char* text) {
    return choose_convert_plan(int4_gemm(shape, {.plan = text}), kH100);
  };
  EXPECT_TRUE(force({1, 256, 256}, "sm90-convert pass=128"));
  EXPECT_THROW(force({1, 256, 256}, "sm90-convert pass=200"), Error);
  EXPECT_THROW(force({1, 8192, 8192}, "sm90-convert pass=8192"), Error);
  EXPECT_THROW(force({1, 256, 128}, "sm90-convert"), Error);
  EXPECT_THROW(force({1, 255, 256}, "sm90-convert"), Error);
  EXPECT_THROW(force({1, 256, 1 << 20}, "sm90-convert"), Error);
}

}  // namespace
}  // namespace ng::sm90
