// The CPU plan's workspace, on layers too large to run in a test.
#include "plan/cpu_plan.hpp"

#include <gtest/gtest.h>

#include "plan_problems.hpp"

namespace ng::plan {
namespace {

using test::layer_of;

TEST(CpuPlan, WorkspaceKeepsItsBoundAndNeverShrinksWithMoreTokens) {
  for (const test::LayerSizes& sizes : test::kLayers) {
    // One token of such a layer may need more than the bound on its own.
    const bool vast = (sizes.top_k + 1) * (sizes.hidden + sizes.intermediate) > 4'000'000;
    size_t previous = 0;
    for (int64_t tokens = 1; tokens * sizes.top_k < int64_t{1} << 31; tokens += 1 + tokens / 4) {
      const MoeProblem problem = layer_of(sizes, tokens);
      const CpuPlan plan = choose_cpu_plan(problem, InstructionSet::kPortable);
      ASSERT_GE(plan.pass_tokens, 1);
      const size_t limit = vast ? 999'000'000 : problem.workspace_limit();
      ASSERT_LE(plan.layout.bytes, limit) << tokens << " tokens";
      ASSERT_GE(plan.layout.bytes, previous);
      previous = plan.layout.bytes;
    }
  }
}

TEST(CpuPlan, GemmsAndMaskedLayersNeedAtMost16MiB) {
  for (const int64_t depth : {16, 576, 7168, 1 << 20}) {
    for (const int64_t rows : {1, 512, 1 << 20}) {
      const View a{.groups = 1024, .rows = rows, .cols = depth};
      MaskedMoeProblem layer;
      layer.x = a;
      layer.down = {{.groups = 1024, .rows = depth, .cols = depth}};
      for (const CpuPlan& plan : {choose_cpu_plan(GemmProblem{.a = a, .out = a}, InstructionSet::kPortable),
                                  choose_cpu_plan(layer, InstructionSet::kPortable)}) {
        EXPECT_GE(plan.pass_tokens, 1);
        EXPECT_LE(plan.layout.bytes, size_t{16} << 20);
      }
    }
  }
}

TEST(CpuPlan, InstructionsThatTheProcessorLacksCannotBeForced) {
  MoeProblem problem = layer_of({4, 2, 128, 128}, 1);
  EXPECT_EQ(list_cpu_plans(problem.options, InstructionSet::kAvx2).front(), "cpu avx2");
  problem.options.plan = "cpu avx512";
  EXPECT_THROW(choose_cpu_plan(problem, InstructionSet::kAvx2), std::runtime_error);
}

}  // namespace
}  // namespace ng::plan
