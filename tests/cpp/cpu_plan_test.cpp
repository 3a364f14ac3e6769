// The CPU plan's workspace, on layers too large to run in a test.
#include "plan/cpu_plan.hpp"

#include <gtest/gtest.h>

namespace ng::plan {
namespace {

struct Sizes {
  int64_t experts, top_k, hidden, intermediate;
};

MoeProblem problem_of(const Sizes& sizes, int64_t tokens) {
  MoeProblem problem;
  problem.x = {.rows = tokens, .cols = sizes.hidden};
  problem.down = {.groups = sizes.experts, .rows = sizes.hidden, .cols = sizes.intermediate};
  problem.ids = {.rows = tokens, .cols = sizes.top_k};
  return problem;
}

TEST(CpuPlan, WorkspaceKeepsItsBoundAndNeverShrinksWithMoreTokens) {
  for (const Sizes& sizes : {Sizes{256, 8, 7168, 2048}, Sizes{128, 8, 2048, 768}, Sizes{8, 2, 4096, 14336},
                             Sizes{1024, 32, 16384, 65536}, Sizes{1024, 1, 16, 16}}) {
    size_t previous = 0;
    for (int64_t tokens = 1; tokens * sizes.top_k < int64_t{1} << 31; tokens += 1 + tokens / 4) {
      const MoeProblem problem = problem_of(sizes, tokens);
      const CpuPlan plan = choose_cpu_plan(problem, InstructionSet::kPortable);
      ASSERT_GE(plan.pass_tokens, 1);
      ASSERT_LE(plan.layout.bytes, static_cast<size_t>(problem.workspace_limit())) << tokens << " tokens";
      ASSERT_GE(plan.layout.bytes, previous);
      previous = plan.layout.bytes;
    }
  }
}

TEST(CpuPlan, WidestLayerStaysUnderOneGigabyte) {
  const MoeProblem problem = problem_of({1024, 32, 1 << 20, 1 << 20}, 56000);
  EXPECT_LT(choose_cpu_plan(problem, InstructionSet::kPortable).layout.bytes, 1e9);
}

TEST(CpuPlan, ProductsAndMaskedLayersNeedAtMost16MiB) {
  for (const int64_t depth : {16, 576, 7168, 1 << 20}) {
    for (const int64_t rows : {1, 512, 1 << 20}) {
      const View a{.groups = 1024, .rows = rows, .cols = depth};
      MaskedMoeProblem layer;
      layer.x = a;
      layer.down = {.groups = 1024, .rows = depth, .cols = depth};
      for (const CpuPlan& plan : {choose_cpu_plan(GemmProblem{.a = a, .out = a}, InstructionSet::kPortable),
                                  choose_cpu_plan(layer, InstructionSet::kPortable)}) {
        EXPECT_GE(plan.pass_tokens, 1);
        EXPECT_LE(plan.layout.bytes, size_t{16} << 20);
      }
    }
  }
}

TEST(CpuPlan, InstructionsThatTheProcessorLacksCannotBeForced) {
  MoeProblem problem = problem_of({4, 2, 128, 128}, 1);
  EXPECT_EQ(list_cpu_plans(problem.options, InstructionSet::kAvx2).front(), "cpu avx2");
  problem.options.plan = "cpu avx512";
  EXPECT_THROW(choose_cpu_plan(problem, InstructionSet::kAvx2), std::runtime_error);
}

}  // namespace
}  // namespace ng::plan
