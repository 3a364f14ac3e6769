// Hopper's plans for MoE layers: their text, limits and workspace, at sizes too large to run in a test.
#include "plan/sm90_moe_plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

std::vector<LayerSizes> layers_in_every_encoding() {
  std::vector<LayerSizes> layers;
  for (LayerSizes sizes : kLayers) {
    for (const Encoding& weights : kExpertEncodings) {
      sizes.weights = weights;
      layers.push_back(sizes);
    }
  }
  return layers;
}

// Calls check(problem, device) for every layer and device, from one token to the most that a call may have.
// Each token count is larger than the last by one, and by the last over `density`.
template <class Check>
void for_each_call(int density, const Options& options, Check check) {
  for (const Device& device : kDevices) {
    for (const LayerSizes& sizes : layers_in_every_encoding()) {
      const int64_t most = (kTwoTo31 - 1) / sizes.top_k;
      for (int64_t next = 1, tokens = 0; tokens < most; next += 1 + next / density) {
        tokens = std::min(next, most);
        const MoeProblem problem = layer_of(sizes, tokens, options);
        EXPECT_NO_THROW(check(problem, device));
        ASSERT_FALSE(testing::Test::HasFailure())
            << "down: " << describe(problem.down) << ", k=" << sizes.top_k << " T=" << tokens << " on "
            << device.sms << " SMs";
      }
    }
  }
}

void expect_within_limits(const PairPlan& plan, const MoeProblem& problem, const Device& device) {
  const int ctas = device.ctas_for(problem.options);
  EXPECT_LE(pair_up_shared_bytes(plan.up->kind(), problem.hidden(), plan.up_stages), device.shared_bytes);
  EXPECT_LE(pair_down_shared_bytes(plan.down->kind(), plan.down_stages), device.shared_bytes);
  EXPECT_LE(problem.tokens(), plan.down->max_tile_m());
  EXPECT_LE(problem.tokens(), kMaxDecodeTokens);
  EXPECT_LE(problem.tokens() * problem.top_k(), std::min(ctas, kMaxDecodePairs));
  EXPECT_LE(ceil_div(problem.hidden(), kScaleBlock), kMaxDecodeKTiles);
  // The up kernel works this out in 32 bits.
  EXPECT_LT(int64_t{problem.intermediate()} / 8 * ctas, kTwoTo31);
}

void expect_within_limits(const ExpertPlan& plan, const MoeProblem& problem, const Device& device) {
  EXPECT_LE(expert_shared_bytes(plan.up->kind(), problem.hidden(), plan.up_stages), device.shared_bytes);
  EXPECT_LE(expert_shared_bytes(plan.down->kind(), problem.intermediate(), plan.down_stages),
            device.shared_bytes);
  EXPECT_LE(problem.tokens() * problem.top_k(), kMaxSortedPairs);
  // The kernels work this out in 32 bits.
  EXPECT_LT(int64_t{kMaxSortedPairs} * ceil_div(problem.intermediate(), kExpertTileChannels) * device.sms,
            kTwoTo31);
}

void expect_within_limits(const TilePlan& plan, const MoeProblem& problem, const Device& device) {
  EXPECT_LE(shared_bytes(plan, problem), device.shared_bytes);
  EXPECT_LE(plan.tile_m, plan.kernel->max_tile_m());
  ASSERT_GE(plan.pass_tokens, 1);

  const int64_t pairs = int64_t{plan.pass_tokens} * problem.top_k();
  // Tickets fit 31 bits even if each pair is a tile.
  const MoeSchedule schedule = schedule_for(plan, problem, plan.pass_tokens);
  const int64_t combines = int64_t{schedule.run_combines.value} * schedule.slab_combine_runs.value;
  EXPECT_LT(
      pairs * (schedule.up_n_tiles.value + schedule.down_n_tiles) + combines * schedule.slabs + device.sms,
      kTwoTo31);
  if (schedule.combine_spread > 0) {
    EXPECT_LT((schedule.combine_spread + combines) * combines, kTwoTo31);
  }
}

void expect_within_limits(const MoePlan& plan, const MoeProblem& problem, const Device& device) {
  EXPECT_LE(workspace_bytes(plan, problem), static_cast<size_t>(problem.workspace_limit())) << text_of(plan);
  EXPECT_LT(workspace_bytes(plan, problem), 1'000'000'000U);
  std::visit([&](const auto& kind) { expect_within_limits(kind, problem, device); }, plan);
}

TEST(Sm90Plan, ChosenPlanKeepsTheWorkspaceBoundAndTheKernelsLimits) {
  for_each_call(16, {}, [](const MoeProblem& problem, const Device& device) {
    expect_within_limits(choose_plan(problem, device), problem, device);
  });
}

TEST(Sm90Plan, ListedPlansAreDistinctParseBackAndFit) {
  for (const Options& options : {Options{}, Options{.max_sms = 7, .expected_rows = 100}}) {
    for_each_call(1, options, [](const MoeProblem& problem, const Device& device) {
      check_listed_plans(problem, device,
                         [&](const MoePlan& plan) { expect_within_limits(plan, problem, device); });
    });
  }
}

TEST(Sm90Plan, WeightOnlyLayersHavePlansThatFit) {
  for (const auto& [weights, x] : kWeightOnlyCases) {
    for (LayerSizes sizes : kLayers) {
      sizes.weights = weights;
      for (const int tokens : {1, 8, 9, 64, 1000, 4096, 1 << 20}) {
        MoeProblem problem = layer_of(sizes, tokens);
        problem.x.dtype = x.format;
        problem.down_bias.cols = problem.hidden();
        make_weight_only(problem);
        EXPECT_NO_THROW(check_listed_plans(
            problem, kH100, [&](const MoePlan& plan) { expect_within_limits(plan, problem, kH100); }));
        ASSERT_FALSE(HasFailure()) << describe(problem.down) << ", k=" << sizes.top_k << " T=" << tokens;
      }
    }
  }
}

TEST(Sm90Plan, WorkspaceBuffersAreAlignedAndApart) {
  for_each_call(1, {.plan = TilePlan::kName}, [](const MoeProblem& problem, const Device& device) {
    const auto plan = std::get<TilePlan>(choose_plan(problem, device));
    const TileWorkspace at = workspace_for(plan, problem);
    const size_t tokens = plan.pass_tokens;
    const size_t pairs = tokens * problem.top_k();
    const auto row_bytes = [](int cols) {
      const size_t groups = ceil_div(cols, kScaleBlock);
      return groups * kScaleBlock + round_up(groups, kScaleBatch) * sizeof(float);
    };
    std::vector<std::pair<size_t, size_t>> buffers{
        {at.counters, schedule_for(plan, problem, plan.pass_tokens).counter_count() * sizeof(int)},
        {at.expert_table, sizeof(int) * 2 * (problem.experts() + 1)},
        {at.sorted_pairs, pairs * 2 * sizeof(int)},
        {at.live_pairs, schedule_for(plan, problem, plan.pass_tokens).run_combines.value * sizeof(LivePairs)},
        {at.tokens, tokens * row_bytes(problem.hidden())},
        {at.hidden, pairs * row_bytes(problem.intermediate())},
        {at.expert_outputs, pairs * plan.slab * kExpertOutputBytes}};
    std::ranges::sort(buffers);
    size_t end = 0;
    for (const auto& [offset, bytes] : buffers) {
      EXPECT_EQ(offset % TileWorkspace::kAlignment, 0U);
      EXPECT_GE(offset, end);
      end = offset + bytes;
    }
    EXPECT_LE(end + TileWorkspace::kAlignment - 16, at.bytes);  // a workspace is only 16-byte aligned
  });
}

TEST(Sm90Plan, LongDeepSeekPrefillNeedsUnder512Megabytes) {
  const MoeProblem problem = layer_of(kDeepSeekTp8, 16384);
  EXPECT_LT(workspace_bytes(choose_plan(problem, kH100), problem), 512'000'000U);
}

TEST(Sm90Plan, ExpertParallelPrefillTakesOnePassAndWideSlabs) {
  const MoeProblem problem = layer_of({32, 8, 7168, 2048}, 21733, {.expected_rows = 1024});
  const auto plan = std::get<TilePlan>(choose_plan(problem, kH100));
  EXPECT_EQ(plan.pass_tokens, 21733);
  const auto sparse = sparse_plan(plan, problem, kH100.sms);
  ASSERT_TRUE(sparse);
  EXPECT_GT(sparse.value_or(plan).slab, plan.slab);
  EXPECT_GE(most_live_pairs(sparse.value_or(plan), plan, problem), 32 * 1024);
}

TEST(Sm90Plan, WideSlabsHaveRoomForASharedExpertsPairs) {
  MoeProblem problem = layer_of({33, 9, 7168, 2048}, 16384);
  problem.shared = &problem;
  problem.router_experts = 256;
  const auto plan = std::get<TilePlan>(choose_plan(problem, kH100));
  const auto sparse = sparse_plan(plan, problem, kH100.sms);
  ASSERT_TRUE(sparse);
  EXPECT_GE(most_live_pairs(sparse.value_or(plan), plan, problem), 2 * plan.pass_tokens);
}

TEST(Sm90Plan, ForcedSlabsAreNotReplacedByWideOnes) {
  const MoeProblem problem = layer_of({32, 8, 7168, 2048}, 21733, {.expected_rows = 1024});
  for (const char* field : {"slab=2", "ring=1", "combine_run=1"})
    EXPECT_EQ(std::get<TilePlan>(forced(problem, concat("sm90-tiles ", field))).sparse_slab, 0) << field;
}

TEST(Sm90Plan, NoTokensNeedNoWorkspace) {
  for (const LayerSizes& sizes : layers_in_every_encoding()) {
    const MoeProblem problem = layer_of(sizes, 0);
    EXPECT_NO_THROW(EXPECT_EQ(workspace_bytes(choose_plan(problem, kH100), problem), 0U))
        << "k=" << sizes.top_k << " H=" << sizes.hidden << " I=" << sizes.intermediate;
  }
}

TEST(Sm90Plan, BatchInvariantGetsOnlyPlansThatSumAsTilesDo) {
  const Options invariant{.batch_invariant = true};
  for_each_call(1, invariant, [](const MoeProblem& problem, const Device& device) {
    for (const std::string& text : list_plans(problem, device)) {
      const bool fp8 = problem.down.format == WeightFormat::kFp8;
      EXPECT_TRUE(text.starts_with(TilePlan::kName) || (fp8 && text.starts_with(ExpertPlan::kName))) << text;
    }
  });
  EXPECT_TRUE(std::holds_alternative<PairPlan>(forced(layer_of(kDeepSeekTp8, 1), "sm90-pairs", kH100)));
  expect_refusal(layer_of(kDeepSeekTp8, 1, invariant), "sm90-pairs", "batch_invariant");
  expect_refusal(layer_of({256, 8, 7168, 256, test::kMxfp4}, 1, invariant), "sm90-experts",
                 "batch_invariant");
}

TEST(Sm90Plan, DecodeThatPairsCannotServeGetsExpertTiles) {
  for (const Options& options : {Options{.batch_invariant = true}, Options{.max_sms = 108}})
    EXPECT_TRUE(std::holds_alternative<ExpertPlan>(choose_plan(layer_of(kDeepSeekTp8, 1, options), kH100)));
}

TEST(Sm90Plan, EightDraftsDoNotReadTheirExpertsEightTimes) {
  for (const LayerSizes& sizes :
       {kDeepSeekTp8, LayerSizes{256, 8, 3072, 1536}, LayerSizes{384, 8, 7168, 256, test::kInt4By32}})
    EXPECT_FALSE(std::holds_alternative<PairPlan>(choose_plan(layer_of(sizes, 8), kH100)));
}

TEST(Sm90Plan, ForcedFieldsAreKept) {
  const auto plan = std::get<TilePlan>(
      forced(layer_of(kDeepSeekTp8, 300),
             "sm90-tiles pass=100 tile_m=48 stages=3 slab=5 ring=2 delay=7 spread=9 combine=3", kH100));
  EXPECT_EQ((std::array{plan.pass_tokens, plan.tile_m, plan.stages, plan.slab, plan.ring, plan.delay,
                        plan.spread, plan.combine_stages}),
            (std::array{100, 48, 3, 5, 2, 7, 9, 3}));
}

TEST(Sm90Plan, BadTextIsRefused) {
  const MoeProblem problem = layer_of(kDeepSeekTp8, 1);
  for (const char* text : {"fastest", "cpu avx2", "sm90-tile", " sm90-tiles", "tile_m=16"}) {
    expect_refusal(problem, text, "sm90-pairs, sm90-experts or sm90-tiles");
  }
  for (const char* word : {"colour=3", "tile_m", "=16", "strips=2", ""}) {
    expect_refusal(problem, concat("sm90-tiles ", word), "must be field=value");
  }
  for (const char* word : {"tile_m=", "tile_m=wide", "tile_m=16x", "tile_m=160", "ring=0", "delay=-1",
                           "stages=1", "slab=1.5", "pass=99999999999999999999"}) {
    expect_refusal(problem, concat("sm90-tiles ", word), concat(word, "; it must be from"));
  }
}

TEST(Sm90Plan, BadValueIsRefusedAfterAGoodOneForTheSameField) {
  for (const char* text : {"sm90-tiles ring=2 ring=", "sm90-tiles ring=2 ring=99999999999999999999"}) {
    expect_refusal(layer_of(kDeepSeekTp8, 1), text, "ring");
  }
}

TEST(Sm90Plan, PlanThatCannotServeTheCallIsRefusedWithItsRule) {
  const MoeProblem decode = layer_of(kDeepSeekTp8, 1);
  expect_refusal(decode, "sm90-tiles tile_m=24", "tile_m must be");
  expect_refusal(decode, "sm90-tiles tile_m=144 stages=6", "shared memory");
  expect_refusal(decode, "sm90-pairs strips=3", "strips must be");
  expect_refusal(decode, "sm90-pairs down_stages=10", "shared memory", {132, 131072, 50 << 20});
  expect_refusal(decode, "sm90-tiles fetch=200", "128 or 256");
  expect_refusal(layer_of({256, 8, 7168, 256, test::kInt4By64}, 1), "sm90-tiles tile_m=144",
                 "a taller one that its kernel has");
  expect_refusal(layer_of({256, 8, 7168, 256, test::kInt4By64}, 9), "sm90-pairs",
                 "8 beside groups under 128");
  MoeProblem transposed = layer_of({256, 8, 7168, 256, test::kMxfp4}, 1);
  transposed.down.scales.col_stride = 7168;
  expect_refusal(transposed, "sm90-pairs", "scales to be contiguous");
  expect_refusal(layer_of(kDeepSeekTp8, 1000), "sm90-pairs", "tokens");
  expect_refusal(layer_of(kDeepSeekTp8, 1, {.max_sms = 4}), "sm90-pairs", "SMs in use");
  expect_refusal(layer_of(kDeepSeekTp8, 33), "sm90-experts", "at most 256");
  expect_refusal(layer_of({8, 2, 32768, 256}, 1), "sm90-experts", "shared memory");
}

}  // namespace
}  // namespace ng::sm90
