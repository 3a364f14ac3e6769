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

// What the kernel is given.
GemmProblem as_quantized(GemmProblem problem) {
  if (problem.a.dtype != NG_E4M3) problem.a = plan::quantized_view(problem.a, problem.a_scaling, nullptr);
  return problem;
}

void expect_fits_shared_memory(const GemmLayout& layout, const GemmPlan& plan, const GemmProblem& problem,
                               const Device& device) {
  const StageLayout& stages = layout.stages;
  EXPECT_GE(stages.stage_bytes,
            bytes_of(problem.b.dtype, plan.columns * kScaleBlock) + plan.tile_m * kScaleBlock);
  for (const int swizzled : {kGemmControlBytes, stages.first_stage, stages.stage_bytes})
    EXPECT_EQ(swizzled % kSwizzleBytes, 0);
  EXPECT_EQ(layout.first_late_scales % 16, 0);

  EXPECT_GE(stages.first_stage,
            kGemmControlBytes + (plan.has_full_tiles(problem.b) ? kConsumerWarps * kChunkBytes : 0));
  EXPECT_GE(stages.first_scales, stages.first_stage + plan.stages * stages.stage_bytes);
  EXPECT_GE(layout.first_late_scales,
            stages.first_token_scale + (kScaleSlots - 1) * stages.batch_bytes + plan.tile_m * kScaleBatch * 4);
  EXPECT_GE(layout.group_table,
            layout.first_late_scales + (has_late_step(problem) ? kLateSlots * kLateBytes : 0));
  EXPECT_GE(layout.end, layout.group_table + 2 * (problem.b.groups + 1) * 4);
  EXPECT_LE(layout.end, device.shared_bytes);
}

void expect_launchable(const GemmPlan& plan, const GemmProblem& problem, const Device& device, bool gated) {
  expect_fits_shared_memory(layout_for(plan, problem, gated), plan, problem, device);
  if (problem.options.batch_invariant) {
    EXPECT_EQ(plan.split, 1);
  }
  if (problem.options.batch_invariant || !problem.options.fast_accumulate) {
    EXPECT_EQ(plan.promote, 1);
  }
  const int cluster = plan.split * plan.pair;
  ASSERT_LE(cluster, kMaxCluster);
  if (is_empty(problem)) return;

  const GemmSchedule schedule = schedule_for(plan, problem, device, gated);
  const int blocks = schedule.teams * plan.split;
  EXPECT_GE(blocks, 1);
  EXPECT_LE(blocks, device.ctas_for(problem.options));
  EXPECT_LE(blocks, plan.blocks);
  EXPECT_EQ(blocks % cluster, 0);
  EXPECT_LE(blocks / cluster, device.clusters.at(cluster));

  // Every team steps or draws once past the last tile.
  const int64_t m_tiles = problem.a.groups * schedule.padded_m_tiles + problem.b.groups;
  EXPECT_LT(m_tiles * schedule.columns + 2 * schedule.teams, kTwoTo31);
}

void expect_within_limits(const GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  expect_launchable(plan, as_quantized(problem), device, false);
  const size_t activations = problem.a.dtype == NG_E4M3 ? 0 : most_quantized_bytes(problem.a);
  EXPECT_LE(workspace_bytes(plan, problem), is_empty(problem) ? 0 : activations + kOwnWorkspace);
}

void expect_within_limits(const GemmPlan& plan, const MaskedMoeProblem& layer, const Device& device) {
  const GemmProblem down = plan::down_gemm(layer, nullptr);
  expect_launchable(plan, as_quantized(plan::up_gemm(layer)), device, true);
  expect_launchable(plan, down, device, false);
  const size_t activations =
      (layer.x.dtype == NG_E4M3 ? 0 : most_quantized_bytes(layer.x)) + most_quantized_bytes(down.a);
  EXPECT_LE(workspace_bytes(plan, layer), layer.x.rows == 0 ? 0 : activations + kOwnWorkspace);
}

template <class Problem>
void expect_good_plans(const Problem& problem, const Device& device) {
  check_listed_plans(problem, device,
                     [&](const GemmPlan& plan) { expect_within_limits(plan, problem, device); });
}

TEST(Sm90GemmPlan, EveryProductHasPlansWithinTheLimits) {
  for_each_setting([](const Options& options, const Device& device) {
    for (const GemmSizes& sizes : kGemms) {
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

TEST(Sm90GemmPlan, EveryMaskedLayerHasPlansThatFitBothProducts) {
  static constexpr float kScale = 1.0F;
  for_each_setting([](const Options& options, const Device& device) {
    for (const MaskedSizes& sizes : kMaskedLayers) {
      for (const Encoding& weights : kExpertEncodings) {
        for (const Encoding& x : kActivations) {
          for (const float* hidden_scale : {static_cast<const float*>(nullptr), &kScale}) {
            MaskedMoeProblem layer = masked_layer_of(sizes, x, weights, options);
            layer.hidden_scale = hidden_scale;
            EXPECT_NO_THROW(expect_good_plans(layer, device));
            ASSERT_FALSE(HasFailure()) << describe(plan::up_gemm(layer), device);
          }
        }
      }
    }
  });
}

// No memory holds these, but the queries take any valid shape.
TEST(Sm90GemmPlan, LargestShapesStillGetAPlan) {
  for (const Encoding& weights : kExpertEncodings) {
    for (const GemmSizes& sizes :
         {GemmSizes{kMost, kMost, kDeepest},
          GemmSizes{kMost, kMost, kDeepest, Grouping::kOffsets, kMaxExperts}}) {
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
    force("columns", {64, 96, 128, 160, 192, 256});
    force("split", {1, 2, 3, 4});
    force("pair", {1, 2});
    force("promote", {0, 1});
    force("stages", {3, 4, 5, 8, 12});
    force("band", {1, 3, 256});
    force("blocks", {1, 3, 7, 1 << 20});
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
    EXPECT_FALSE(scales_vary_along_k(view) || scales_vary_by_row(view));
  }
}

TEST(Sm90GemmPlan, BadTextIsRefused) {
  const GemmProblem problem = gemm_of({256, 512, 1024});
  for (const char* text : {"fastest", "sm90-tiles", " sm90-gemm"}) expect_refusal(problem, text, "sm90-gemm");
  expect_refusal(problem, "sm90-gemm slab=2", "must be field=value");
  for (const char* word : {"tile_m=160", "columns=32", "split=5", "pair=3", "stages=2", "band=0", "blocks=0"})
    expect_refusal(problem, concat("sm90-gemm ", word), concat(word, "; it must be from"));
}

TEST(Sm90GemmPlan, PlanThatCannotServeTheCallIsRefusedWithItsRule) {
  const auto refused = [](const auto& problem, const char* fields, const char* rule) {
    expect_refusal(problem, concat("sm90-gemm ", fields), rule);
  };
  constexpr GemmSizes kSizes{256, 512, 1024};
  const GemmProblem dense = gemm_of(kSizes);
  refused(dense, "tile_m=48", "tile_m must be");
  refused(dense, "columns=100", "160, 192 or 256");
  refused(dense, "tile_m=64 columns=192", "needs columns=256");
  refused(dense, "tile_m=64 columns=256 pair=2", "pair=2 needs");
  refused(dense, "tile_m=128 split=3 pair=2", "split x pair");
  refused(dense, "tile_m=64 columns=256 split=2", "a split needs a dense product");
  refused(dense, "tile_m=128 columns=256 stages=12", "shared memory");
  refused(dense, "tile_m=128 pair=2 blocks=1", "blocks must be");
  refused(dense, "tile_m=128 split=2 blocks=4", "tiles x split");
  refused(dense, "lookahead=2", "no tickets");
  refused(dense, "tile_m=128 columns=256 promote=0", "needs fast_accumulate");
  refused(gemm_of({256, 512, 256}), "tile_m=128 split=3 pair=1", "a block of K for each part");
  refused(gemm_of({4096, 4096, 1024}), "tile_m=128 split=2", "a cluster for each tile");
  refused(gemm_of(kSizes, kPerRow, kInt4By128), "tile_m=144", "int4 tiles");
  refused(gemm_of(kSizes, kPerGroup, kPerGroup), "tile_m=128", "1 x 128 groups");

  const auto with = [&](const Options& options) { return gemm_of(kSizes, kPerRow, kPerRow, options); };
  refused(with({.max_sms = 1}), "tile_m=128 pair=2", "SMs in use");
  refused(with({.batch_invariant = true}), "tile_m=128 split=2", "batch_invariant");
  refused(with({.batch_invariant = true, .fast_accumulate = true}), "tile_m=128 promote=0", "batch_invariant");
  refused(with({.fast_accumulate = true}), "tile_m=128 columns=160 promote=0", "columns=128, 192 or 256");
  refused(gemm_of(kSizes, kPerGroup, kPerRow, {.fast_accumulate = true}), "tile_m=128 promote=0",
          "along K");

  const GemmProblem banded = gemm_of({256, 512, 1024, Grouping::kBands, 4});
  refused(banded, "tile_m=144", "within its band");
  refused(banded, "tile_m=128 pair=2", "pair=2 needs a dense");
  refused(banded, "tile_m=128 split=2", "a split needs a dense");
  refused(banded, "prefetch=4", "only a dense product");
  refused(gemm_of({256, 512, 1024, Grouping::kOffsets, 4}), "band=3", "band must be 16");
  refused(masked_layer_of({4, 256, 1024, 512}), "tile_m=128", "a masked layer");
  refused(masked_layer_of({4, 256, 1024, 512}), "tile_m=64 columns=128", "a masked layer");
}

}  // namespace
}  // namespace ng::sm90
