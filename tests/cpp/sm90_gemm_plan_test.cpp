// Hopper's plans for GEMMs and masked layers: their limits, workspace and refusals.
#include "plan/sm90_gemm_plan.hpp"

#include <gtest/gtest.h>

#include <span>
#include <string>
#include <vector>

#include "plan/activations.hpp"
#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

constexpr std::array kOptions{Options{},
                              Options{.fast_accumulate = true},
                              Options{.batch_invariant = true, .fast_accumulate = true},
                              Options{.max_sms = 1},
                              Options{.max_sms = 7, .expected_rows = 100},
                              Options{.max_sms = 1000, .expected_rows = kMost}};

// Calls check(options, device) for all options on an H100, and for no options on the other devices.
template <class Check>
void for_each_setting(Check check) {
  for (const Options& options : kOptions) check(options, kH100);
  for (const Device& device : std::span(kDevices).subspan(1)) check(Options{}, device);
}

void expect_fits_shared_memory(const GemmLayout& layout, const GemmPlan& plan, const GemmProblem& problem,
                               const Device& device) {
  const StageLayout& stages = layout.stages;
  EXPECT_GE(stages.stage_bytes,
            bytes_of(problem.b.dtype, plan.tile_n * kScaleBlock) + plan.tile_m * kScaleBlock);
  for (const int swizzled : {kGemmControlBytes, stages.first_stage, stages.stage_bytes})
    EXPECT_EQ(swizzled % kSwizzleBytes, 0);
  EXPECT_EQ(layout.first_late_scales % 16, 0);

  EXPECT_GE(stages.first_stage,
            kGemmControlBytes + (plan.has_full_tiles() ? kConsumerWarps * kChunkBytes : 0));
  EXPECT_GE(stages.first_scales, stages.first_stage + plan.stages * stages.stage_bytes);
  EXPECT_GE(layout.first_late_scales, stages.first_token_scale + (kScaleSlots - 1) * stages.batch_bytes +
                                          (problem.weight_only() ? 0 : plan.tile_m * kScaleBatch * 4));
  EXPECT_GE(layout.group_table,
            layout.first_late_scales + (has_late_step(problem) ? kLateSlots * late_bytes(plan.tile_m) : 0));
  EXPECT_GE(layout.end, layout.group_table + 2 * (problem.b.groups + 1) * 4);
  EXPECT_LE(layout.end, device.shared_bytes);
}

void expect_launchable(const GemmPlan& plan, const GemmProblem& problem, const Device& device, bool gated) {
  expect_fits_shared_memory(layout_for(plan, problem, gated), plan, problem, device);
  if (problem.options.batch_invariant) {
    EXPECT_EQ(plan.split_k, 1);
  }
  if (problem.options.batch_invariant || !problem.options.fast_accumulate) {
    EXPECT_EQ(plan.promote, 1);
  }
  const int cluster = plan.split_k * plan.multicast;
  ASSERT_LE(cluster, kMaxCluster);
  if (is_empty(problem)) return;

  const GemmSchedule schedule =
      schedule_for(plan, problem, device, gated ? static_cast<int>(problem.b.rows / 2) : 0);
  const int ctas = schedule.wave * plan.split_k;
  EXPECT_GE(ctas, 1);
  EXPECT_LE(ctas, device.ctas_for(problem.options));
  EXPECT_LE(ctas, plan.ctas);
  EXPECT_EQ(ctas % cluster, 0);
  EXPECT_LE(ctas / cluster, device.clusters.at(cluster));

  // Every cluster steps or draws once past the last tile.
  const int64_t m_tiles = problem.a.groups * schedule.padded_m_tiles + problem.b.groups;
  EXPECT_LT(m_tiles * schedule.n_tiles.value + 2 * schedule.wave, kTwoTo31);
}

// FP8 tokens are read in place, except beside MXFP4.
size_t most_token_bytes(const View& tokens, const Weights& weights) {
  return tokens.dtype == NG_E4M3 && weights.dtype != NG_E2M1 ? 0 : most_quantized_bytes(tokens);
}

void expect_within_limits(const GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  expect_launchable(plan, plan::as_quantized(problem), device, false);
  const size_t activations = most_token_bytes(problem.a, problem.b);
  EXPECT_LE(workspace_bytes(plan, problem), is_empty(problem) ? 0 : activations + kOwnWorkspace);
}

void expect_within_limits(const GemmPlan& plan, const MaskedMoeProblem& layer, const Device& device) {
  const GemmProblem down = plan::down_gemm(layer, nullptr);
  expect_launchable(plan, plan::as_quantized(plan::up_gemm(layer)), device, true);
  expect_launchable(plan, down, device, false);
  const size_t activations = most_token_bytes(layer.x, layer.gate_up) + most_quantized_bytes(down.a);
  EXPECT_LE(workspace_bytes(plan, layer), layer.x.rows == 0 ? 0 : activations + kOwnWorkspace);
}

template <class Problem>
void expect_good_plans(const Problem& problem, const Device& device) {
  check_listed_plans(problem, device,
                     [&](const GemmPlan& plan) { expect_within_limits(plan, problem, device); });
}

TEST(Sm90GemmPlan, EveryGemmHasPlansWithinTheLimits) {
  for_each_setting([](const Options& options, const Device& device) {
    for (const GemmShape& sizes : kGemms) {
      for (const Encoding& b : kWeights) {
        for (const Encoding& a : kActivations) {
          for (const int64_t bias : {int64_t{0}, sizes.n}) {
            GemmProblem problem = gemm_of(sizes, a, b, options);
            problem.bias.cols = bias;
            EXPECT_NO_THROW(expect_good_plans(problem, device));
            ASSERT_FALSE(HasFailure()) << describe(problem, device) << ", bias " << bias;
          }
        }
      }
    }
  });
}

TEST(Sm90GemmPlan, EveryMaskedLayerHasPlansThatFitBothGemms) {
  static constexpr float kScale = 1.0F;
  for_each_setting([](const Options& options, const Device& device) {
    for (const MaskedSizes& sizes : kMaskedLayers) {
      for (const Encoding& weights : kExpertEncodings) {
        for (const Encoding& x : kActivations) {
          for (const float* hidden_scale : {static_cast<const float*>(nullptr), &kScale}) {
            MaskedMoeProblem layer = masked_layer_of(sizes, x, weights, options);
            layer.hidden_scale = {hidden_scale};
            EXPECT_NO_THROW(expect_good_plans(layer, device));
            ASSERT_FALSE(HasFailure()) << describe(plan::up_gemm(layer), device);
          }
        }
      }
    }
  });
}

TEST(Sm90GemmPlan, WeightOnlyCallsHavePlansThatFit) {
  for (const auto& [weights, tokens] : kWeightOnlyCases) {
    for (const GemmShape& sizes : kGemms) {
      GemmProblem problem = gemm_of(sizes, tokens, weights);
      problem.a_scaling = {.weight_only = true};
      problem.bias.cols = sizes.n;
      make_bulky(problem.b);
      EXPECT_NO_THROW(expect_good_plans(problem, kH100));
      ASSERT_FALSE(HasFailure()) << describe(problem);
    }
    for (const MaskedSizes& sizes : kMaskedLayers) {
      MaskedMoeProblem layer = masked_layer_of(sizes, tokens, weights);
      make_weight_only(layer);
      EXPECT_NO_THROW(check_listed_plans(layer, kH100, [&](const GemmPlan& plan) {
        expect_launchable(plan, plan::up_gemm(layer), kH100, true);
        expect_launchable(plan_of_down(plan), plan::down_gemm(layer, nullptr), kH100, false);
      }));
      ASSERT_FALSE(HasFailure()) << describe(plan::up_gemm(layer));
    }
  }
}

// These fill the shared memory to within a few hundred bytes.
TEST(Sm90GemmPlan, TheReleasesFullestPlansStillFit) {
  constexpr GemmShape kManyGroups{1024, 4096, 7168, Grouping::kCounts, 256};
  EXPECT_NO_THROW(
      forced(gemm_of(kManyGroups, kPerRow, kPerRow), "sm90-gemm width=144 columns=256 stages=4", kH100));
  EXPECT_NO_THROW(
      forced(gemm_of(kManyGroups, kPerRow, kPerBlock), "sm90-gemm width=32 columns=256 stages=6", kH100));
}

// No memory holds these, but the queries take any valid shape.
TEST(Sm90GemmPlan, LargestShapesStillGetAPlan) {
  for (const Encoding& weights : kExpertEncodings) {
    for (const GemmShape& sizes : {GemmShape{kMost, kMost, kDeepest},
                                   GemmShape{kMost, kMost, kDeepest, Grouping::kOffsets, kMaxExperts}}) {
      const GemmProblem problem = gemm_of(sizes, kBf16, weights);
      EXPECT_GE(workspace_bytes(choose_plan(problem, kH100), problem), size_t{kMost} * kDeepest);
    }
    const MaskedMoeProblem layer = masked_layer_of({1, kMost, kDeepest, kDeepest}, kBf16, weights);
    EXPECT_GE(workspace_bytes(choose_plan(layer, kH100), layer), size_t{kMost} * 2 * kDeepest);
  }
}

TEST(Sm90GemmPlan, AnyForcedPlanIsRefusedOrKeepsTheLimits) {
  int served = 0;
  for (unsigned seed = 0; seed < 40000; ++seed) {
    std::mt19937 random(seed);
    const auto any_of = [&](const auto& values) { return values[random() % std::size(values)]; };
    std::string text(GemmPlan::kName);
    const auto force = [&](const char* field, std::initializer_list<int> values) {
      if (random() % 3 == 0) text += concat(' ', field, '=', one_of(random, values));
    };
    force("tile_m", {16, 32, 64, 128, 144});
    force("tile_n", {64, 96, 128, 160, 192, 256});
    force("split_k", {1, 2, 3, 4});
    force("multicast", {1, 2});
    force("promote", {0, 1});
    force("stages", {3, 4, 5, 8, 12});
    force("raster", {1, 3, 256});
    force("ctas", {1, 3, 7, 1 << 20});
    const Device device = any_of(kDevices);
    const Options options = any_of(kOptions);
    const Encoding a = any_of(kActivations), b = any_of(kWeights);
    const GemmProblem problem = gemm_of(any_of(kGemms), a, b, options);
    try {
      const GemmPlan plan = forced(problem, text, device);
      const GemmPlan asked = plan::parse<GemmPlan>(text);
      for (const auto& field : GemmPlan::fields()) {
        EXPECT_TRUE(asked.*field.member == plan::kOpen || asked.*field.member == plan.*field.member)
            << field.name;
      }
      expect_within_limits(plan, problem, device);
      ++served;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("cannot serve"), std::string::npos) << error.what();
    }
    ASSERT_FALSE(HasFailure()) << describe(problem, device) << ", " << text;
  }
  EXPECT_GT(served, 4000);
}

TEST(Sm90GemmPlan, QuantizedRowsAndTheirScalesStayWithinTheirBytes) {
  static constexpr float kScale = 1.0F;
  for (const int64_t k : {16, 128, 144, 528, 16400}) {
    const View rows = view_of(kBf16, 3, 5, k);
    for (const InputScaling& scaling : {InputScaling{}, InputScaling{.per_group = false}}) {
      Bytes memory(plan::quantized_bytes(rows, scaling));
      const View view = plan::quantized_view(rows, scaling, memory.data());
      const Scales& scales = view.scales;
      const int64_t row_scales = ceil_div(k, scales.block_cols);
      EXPECT_EQ(row_scales, scaling.per_group ? ceil_div(k, kScaleBlock) : 1);
      EXPECT_EQ(view.row_stride, round_up(k, kScaleBlock));
      EXPECT_EQ(view.group_stride, 5 * view.row_stride);
      EXPECT_GE(scales.row_stride, row_scales);
      EXPECT_EQ(scales.group_stride, 5 * scales.row_stride);
      EXPECT_EQ(static_cast<void*>(scales.data), memory.data() + 3 * view.group_stride);
      EXPECT_LE(3 * view.group_stride + 3 * scales.group_stride * 4, std::ssize(memory));
      EXPECT_EQ(memory.size() % 256, 0U);
    }
    const View view = plan::quantized_view(rows, {.static_scale = &kScale}, nullptr);
    EXPECT_EQ(view.scales.data, &kScale);
    EXPECT_FALSE(scales_vary_along_k(view) || view.scales.block_rows < view.rows);
  }
}

TEST(Sm90GemmPlan, ClustersShrinkWithMaxSmsUnlessForced) {
  const auto cluster = [](const GemmShape& sizes, const Options& options) {
    const GemmPlan plan = choose_plan(gemm_of(sizes, kPerGroup, kPerBlock, options), kH100);
    return plan.split_k * plan.multicast;
  };
  constexpr GemmShape kOneLongTile{16, 128, 65536};
  for (const auto& [max_sms, largest] : {std::pair{0, 4}, {48, 4}, {47, 3}, {31, 2}, {16, 2}, {15, 1}}) {
    EXPECT_EQ(cluster(kOneLongTile, {.max_sms = max_sms}), largest) << max_sms;
    for (const GemmShape& sizes : kGemms) EXPECT_LE(cluster(sizes, {.max_sms = max_sms}), largest) << max_sms;
  }
  EXPECT_EQ(cluster(kOneLongTile, {.max_sms = 4, .plan = "sm90-gemm split_k=4"}), 4);
}

TEST(Sm90GemmPlan, BadTextIsRefused) {
  const GemmProblem problem = gemm_of({256, 512, 1024});
  for (const char* text : {"fastest", "sm90-tiles", " sm90-gemm"}) expect_refusal(problem, text, "sm90-gemm");
  expect_refusal(problem, "sm90-gemm slab=2", "must be field=value");
  for (const char* word :
       {"tile_m=272", "tile_n=32", "split_k=5", "multicast=3", "stages=2", "raster=0", "ctas=0"})
    expect_refusal(problem, concat("sm90-gemm ", word), concat(word, "; it must be from"));
}

TEST(Sm90GemmPlan, PlanThatCannotServeTheCallIsRefusedWithItsRule) {
  const auto refused = [](const auto& problem, const char* fields, const char* rule) {
    expect_refusal(problem, concat("sm90-gemm ", fields), rule);
  };
  constexpr GemmShape kSizes{256, 512, 1024};
  const GemmProblem dense = gemm_of(kSizes);
  refused(dense, "tile_m=48", "no kernel has that tile");
  refused(dense, "tile_n=100", "tile_m=128 tile_n=160; tile_m=128 tile_n=192");
  refused(dense, "tile_m=64 tile_n=192", "tile_m=16|32|64|144 tile_n=256");
  refused(dense, "tile_m=64 tile_n=256 multicast=2", "multicast=2 needs");
  refused(dense, "tile_m=128 split_k=3 multicast=2", "split_k x multicast");
  refused(dense, "tile_m=64 tile_n=256 split_k=2", "split-K needs a dense GEMM");
  refused(dense, "tile_m=128 tile_n=256 stages=12", "shared memory");
  refused(dense, "tile_m=128 multicast=2 ctas=1", "ctas must be");
  refused(dense, "tile_m=128 split_k=2 ctas=4", "tiles x split_k");
  refused(dense, "lookahead=2", "no tickets");
  refused(dense, "tile_m=128 tile_n=256 promote=0", "needs fast_accumulate");
  refused(gemm_of({256, 512, 256}), "tile_m=128 split_k=3 multicast=1", "a K tile for each part");
  refused(gemm_of({4096, 4096, 1024}), "tile_m=128 split_k=2", "a cluster for each tile");
  refused(gemm_of(kSizes, kPerRow, kInt4By64), "tile_m=144",
          "For int4 g64 weights and these activations Hopper has");
  refused(gemm_of(kSizes, kPerGroup, kPerGroup), "tile_m=128", "1 x 128 groups");

  const auto with = [&](const Options& options) { return gemm_of(kSizes, kPerRow, kPerRow, options); };
  refused(with({.max_sms = 1}), "tile_m=128 multicast=2", "SMs in use");
  refused(with({.batch_invariant = true}), "tile_m=128 split_k=2", "batch_invariant");
  refused(with({.batch_invariant = true, .fast_accumulate = true}), "tile_m=128 promote=0",
          "batch_invariant");
  refused(with({.fast_accumulate = true}), "tile_m=128 tile_n=160 promote=0", "tile_n=192 promote=0");
  refused(gemm_of(kSizes, kPerGroup, kPerRow, {.fast_accumulate = true}), "tile_m=128 promote=0", "along K");

  const GemmProblem banded = gemm_of({256, 512, 1024, Grouping::kBands, 4});
  refused(banded, "tile_m=144", "within its band");
  refused(banded, "tile_m=128 multicast=2", "multicast=2 needs a dense");
  refused(banded, "tile_m=128 split_k=2", "split-K needs a dense");
  refused(banded, "prefetch=4", "only a dense GEMM");
  refused(gemm_of({256, 512, 1024, Grouping::kOffsets, 4}), "raster=3", "raster must be 16");
  refused(masked_layer_of({4, 256, 1024, 512}), "tile_m=128", "a masked layer");
  refused(masked_layer_of({4, 256, 1024, 512}), "tile_m=64 tile_n=128", "a masked layer");
}

}  // namespace
}  // namespace ng::sm90
