// ng_moe_block on the CPU, and how a GPU shares out its router.
#include <cmath>

#include "layer.hpp"
#include "plan/router_plan.hpp"

namespace ng::test {
namespace {

using Values = std::vector<double>;

ng_experts experts_of(const Layer& layer) {
  return {.size = sizeof(ng_experts), .gate_up = &layer.gate_up, .down = &layer.down};
}

// The unit layer, whose router ties experts 1 and 3 for the best. The shared expert returns 2.
struct Block {
  Block() {
    for (const int expert : {1, 3}) router.set(expert * 128, 1);
  }

  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_moe_block_workspace, ng_moe_block); }

  void expect_everywhere(double value) const {
    ASSERT_TRUE(succeeded(run()));
    EXPECT_EQ(out.values(), Values(out.count(), value));
  }

  Layer routed, apart{{.experts = 1, .intermediate = 256}};
  ng_experts experts = experts_of(routed), shared = experts_of(apart);
  HostTensor router{NG_BFLOAT16, {4, 128}}, gate{NG_FLOAT32, {128}};
  HostTensor& out = routed.out;
  ng_moe_block_args args{.size = sizeof(ng_moe_block_args),
                         .x = &routed.x,
                         .router = &router,
                         .renormalize = 1,
                         .top_k = 2,
                         .experts = &experts,
                         .out = &out};
};

TEST(MoeBlock, AddsTheRoutedExpertsTheGatedSharedOneAndTheResidual) {
  Block block;
  block.expect_everywhere(3);
  block.args.shared = &block.shared;
  block.expect_everywhere(5);
  block.args.shared_gate = &block.gate;
  block.expect_everywhere(4);
  block.args.add = &block.out;
  block.expect_everywhere(8);
  EXPECT_FALSE(plans_of(block.args, ng_moe_block_plans).empty());
}

TEST(MoeBlock, TakesLogitsAndGivesGlobalIds) {
  Block block;
  HostTensor logits(NG_FLOAT32, {2, 6}), logit_bias(NG_FLOAT16, {6}), map(NG_INT64, {6});
  logits.assign({0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 5, 0});
  logit_bias.set(5, 5);
  map.assign({0, 1, 2, -1, -1, 3});
  block.args.router = nullptr;
  block.args.logits = &logits;
  block.args.logit_bias = &logit_bias;
  block.args.expert_map = &map;
  block.args.ids = &block.routed.ids;
  block.expect_everywhere(2);
  EXPECT_EQ(block.routed.ids.values(), (Values{4, 5, 4, 5}));
}

TEST(MoeBlock, PaddingGoesToNoExpertUnlessTheStructEndsBeforeIt) {
  Block block;
  HostTensor padding(NG_INT8, {2});
  padding.assign({0, 1});
  block.args.padding = &padding;
  ASSERT_TRUE(succeeded(block.run()));
  EXPECT_EQ(block.out.row(0, 0), Values(128, 3));
  EXPECT_EQ(block.out.row(0, 1), Values(128, 0));
  block.args.size = offsetof(ng_moe_block_args, padding);
  block.expect_everywhere(3);
}

TEST(MoeBlock, BadArgumentsAreRefused) {
  expect_refusals<Block>({
      {"router and logits are NULL", [](auto& c) { c.args.router = nullptr; }},
      {"experts is NULL", [](auto& c) { c.args.experts = nullptr; }},
      {"without an expert_map they must be as many", [](auto& c) { c.router.shape[0] = 3; }},
      {"shared has 4 experts; it must have 1", [](auto& c) { c.args.shared = &c.experts; }},
      {"shared_gate is set; it needs a shared expert", [](auto& c) { c.args.shared_gate = &c.gate; }},
      {"group_scoring is 2", [](auto& c) { c.args.group_scoring = 2; }},
  });
}

plan::RouterPlan router_plan(int64_t tokens, const Options& options = {}) {
  const RouterProblem problem{.x = {.dtype = NG_BFLOAT16, .rows = tokens, .cols = 7168},
                              .weight = {.dtype = NG_BFLOAT16, .rows = 256, .cols = 7168}};
  return plan::choose_router_plan(problem, options, 132);
}

TEST(RouterPlan, SplitsKForFewTokensAndTakesLargeTilesForMany) {
  EXPECT_EQ(router_plan(1).parts, kMaxLogitParts);
  EXPECT_EQ(router_plan(1).tile, 0U);
  EXPECT_EQ(router_plan(16384).parts, 1);
  EXPECT_EQ(router_plan(16384).tile, plan::kRouterTiles.size() - 1);
}

TEST(RouterPlan, BatchInvariantSumsInOneOrderAtAnyBatch) {
  for (int64_t tokens = 1; tokens < 100'000; tokens += tokens / 3 + 1) {
    const plan::RouterPlan chosen = router_plan(tokens, {.batch_invariant = true});
    EXPECT_EQ(chosen.parts, 1) << tokens;
    EXPECT_EQ(plan::kRouterTiles.at(chosen.tile).warps_k(), plan::kRouterWarps) << tokens;
  }
}

}  // namespace
}  // namespace ng::test
