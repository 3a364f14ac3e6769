// The portable back end's plans on Ada and Blackwell: their limits, workspace, tiles and refusals.
#include "plan/portable_plan.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "core/rows.hpp"
#include "plan/activations.hpp"
#include "plan/gpu_kind.hpp"
#include "plan/portable_workspace.hpp"
#include "plan_problems.hpp"
#include "tile_cover.hpp"

namespace ng::portable {
namespace {

using namespace test;
using plan::gpu_kind;
using plan::GpuKind;

struct Card : Device {
  const char* name;
  int capability;
};

constexpr Card kL40S{{142, 101376}, "L40S", 89};
constexpr std::array kCards{kL40S, Card{{170, 101376}, "RTX 5090", 120}, Card{{148, 232448}, "B200", 100}};

TEST(GpuKind, AdaAndBlackwellGetThePortableBackEnd) {
  for (const Card& card : kCards) {
    for (const char* setting : {"", "auto", "portable"})
      EXPECT_EQ(gpu_kind(card.name, card.capability, setting), GpuKind::kPortable) << card.name;
    EXPECT_GE(card.shared_bytes, plan::kAdaSharedBytes) << card.name;
  }
}

TEST(GpuKind, HopperGetsItsOwnUnlessToldOtherwise) {
  EXPECT_EQ(gpu_kind("H100", 90, ""), GpuKind::kHopper);
  EXPECT_EQ(gpu_kind("H100", 90, "auto"), GpuKind::kHopper);
  EXPECT_EQ(gpu_kind("H100", 90, "portable"), GpuKind::kPortable);
}

TEST(GpuKind, CallsStartEarlyUnlessToldOtherwise) {
  EXPECT_TRUE(plan::calls_start_early(""));
  EXPECT_TRUE(plan::calls_start_early("1"));
  EXPECT_FALSE(plan::calls_start_early("0"));
  EXPECT_THROW(plan::calls_start_early("off"), Error);
}

void expect_no_kind(int capability, const char* setting, ng_status status, const std::string& message) {
  try {
    gpu_kind("the card", capability, setting);
    ADD_FAILURE() << capability << " and \"" << setting << "\" were taken";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status);
    EXPECT_EQ(error.what(), message);
  }
}

TEST(GpuKind, GpuWithoutFp8IsRefused) {
  for (const auto& [capability, text] : {std::pair{75, "7.5"}, {80, "8.0"}, {86, "8.6"}, {87, "8.7"}}) {
    for (const char* setting : {"", "portable"}) {
      expect_no_kind(capability, setting, NG_UNSUPPORTED_DEVICE,
                     concat("the card has compute capability ", text,
                            " and no FP8 tensor cores; narrowgauge needs 8.9 (Ada) or later"));
    }
  }
}

TEST(GpuKind, BadSettingIsRefused) {
  for (const int capability : {89, 90}) {
    for (const char* setting : {"hopper", "Portable", "portable ", "1"}) {
      expect_no_kind(capability, setting, NG_INVALID_ARGUMENT,
                     concat("NARROWGAUGE_BACKEND is \"", setting, "\"; it must be auto or portable"));
    }
  }
}

template <class Values>
const auto& any_of(std::mt19937& random, const Values& values) {
  return values[random() % std::size(values)];
}

// Mostly small, since only small calls split K.
int random_rows(std::mt19937& random) { return between(random, 0, one_of(random, {2, 20, 300, 3000})); }
int random_depth(std::mt19937& random) { return 16 * between(random, 1, one_of(random, {10, 100, 1500})); }
int random_experts(std::mt19937& random) { return one_of(random, {1, 2, 8, 33, 256, 1024}); }

Options random_options(std::mt19937& random) {
  return {.batch_invariant = random() % 5 == 0,
          .fast_accumulate = random() % 2 == 0,
          .max_sms = one_of(random, {0, 0, 0, 1, 7, 64, 1000}),
          .expected_rows = one_of(random, {0, 0, 1, 20, 100, kMost})};
}

StaticScale random_static_scale(std::mt19937& random, bool per_expert = false) {
  static constexpr float kScale = 1.0F;
  return random() % 4 == 0 ? StaticScale{&kScale, per_expert ? 1 : 0} : StaticScale{};
}

void add_random_features(Experts& experts, std::mt19937& random) {
  experts.token_scaling.static_scale = random_static_scale(random, random() % 2 == 0);
  experts.hidden_scale = random_static_scale(random, random() % 2 == 0);
  experts.activation.gated = random() % 4 != 0;
  if (!experts.activation.gated) experts.gate_up.rows /= 2;
}

GemmProblem random_gemm(std::mt19937& random) {
  const auto grouping = one_of(
      random, {Grouping::kNone, Grouping::kNone, Grouping::kOffsets, Grouping::kBands, Grouping::kCounts});
  const GemmShape sizes{random_rows(random), random_rows(random), random_depth(random), grouping,
                        grouping == Grouping::kNone ? 1 : random_experts(random)};
  const Encoding a = any_of(random, kActivations), b = any_of(random, kWeights);
  GemmProblem problem = gemm_of(sizes, a, b, random_options(random));
  problem.a_scaling.static_scale = random_static_scale(random);
  return problem;
}

MaskedMoeProblem random_masked_layer(std::mt19937& random) {
  const MaskedSizes sizes{random_experts(random), random_rows(random), random_depth(random),
                          random_depth(random)};
  const Encoding x = any_of(random, kActivations), weights = any_of(random, kWeights);
  MaskedMoeProblem layer = masked_layer_of(sizes, x, weights, random_options(random));
  add_random_features(layer, random);
  return layer;
}

MoeProblem random_layer(std::mt19937& random) {
  const LayerSizes sizes{random_experts(random), one_of(random, {1, 2, 7, 8, 32}), random_depth(random),
                         random_depth(random), any_of(random, kWeights)};
  const int tokens = one_of(random, {random_rows(random), random_rows(random), between(random, 1, 1 << 18)});
  MoeProblem layer = layer_of(sizes, tokens, random_options(random));
  layer.x = view_of(any_of(random, kActivations), 1, tokens, layer.hidden());
  add_random_features(layer, random);
  layer.weight_on_input = random() % 4 == 0;
  if (random() % 4 == 0) layer.expert_map.cols = 8 * sizes.experts;
  return layer;
}

// Calls check(problem, card) on `count` random calls of each kind.
template <class Check>
void for_random_calls(unsigned count, Check check) {
  for (unsigned seed = 0; seed < count; ++seed) {
    std::mt19937 random(seed);
    const Card& card = kCards.at(seed % kCards.size());
    EXPECT_NO_THROW(check(random_gemm(random), card));
    EXPECT_NO_THROW(check(random_masked_layer(random), card));
    EXPECT_NO_THROW(check(random_layer(random), card));
    ASSERT_FALSE(testing::Test::HasFailure()) << "seed " << seed << " on " << card.name;
  }
}

// A GEMM that a call launches.
struct Launch {
  GemmPlan plan;
  GemmProblem problem;
  int channels;  // see schedule_for
};

std::vector<Launch> launches(const GemmPlan& plan, const GemmProblem& problem) {
  return {{plan, problem, 0}};
}

std::vector<Launch> launches(const LayerPlan& plan, const MaskedMoeProblem& layer) {
  return {{plan.up(), plan::up_gemm(layer), layer.intermediate()},
          {plan.down(), plan::down_gemm(layer, nullptr), 0}};
}

std::vector<Launch> launches(const MoePlan& plan, const MoeProblem& layer) {
  const auto [up, down] = pass_gemms(layer, plan.pass_tokens);
  return {{plan.up(), up, layer.intermediate()}, {plan.down(), down, 0}};
}

void expect_launchable(const Launch& launch, const Device& device) {
  const auto& [plan, problem, channels] = launch;
  EXPECT_TRUE(std::has_single_bit(static_cast<unsigned>(plan.tile_m)));
  EXPECT_LE(plan.tile_m, channels > 0 ? kMaxGatedTileM : kMaxTileM);
  EXPECT_LE(plan.split_k, problem.options.batch_invariant ? 1 : ceil_div(problem.b.cols, kScaleBlock));

  const Layout layout = layout_for(problem, plan.tile_m, plan.stages);
  const int scales = scales_in_k_tile(problem.b.format) * kTileN + plan.tile_m;
  EXPECT_GE(layout.stage_bytes,
            bytes_of(problem.b.dtype, kTileN * kScaleBlock) + plan.tile_m * kScaleBlock + scales * 4);
  EXPECT_EQ(layout.stage_bytes % 16, 0);  // for cp.async
  EXPECT_GE(layout.group_table, kControlBytes + plan.stages * layout.stage_bytes);
  EXPECT_GE(layout.end, layout.group_table + 2 * (problem.b.groups + 1) * 4);
  EXPECT_LE(layout.end, device.shared_bytes);
}

// Each part leaves a sum for every row and every weight row of its tiles.
size_t needed_parts_bytes(const std::vector<Launch>& gemms) {
  size_t bytes = 0;
  for (const auto& [plan, problem, channels] : gemms) {
    if (plan.split_k == 1 || is_empty(problem)) continue;
    const size_t columns =
        size_t{kTileN} * (channels > 0 ? 2 : 1) * schedule_for(plan, problem, channels).n_tiles.value;
    bytes = std::max(bytes, sizeof(float) * plan.split_k * problem.a.groups * problem.a.rows * columns);
  }
  return bytes;
}

// Of offsets and lengths.
void expect_apart(std::vector<std::pair<size_t, size_t>> buffers, size_t total) {
  std::ranges::sort(buffers);
  size_t end = 0;
  for (const auto& [offset, bytes] : buffers) {
    if (bytes == 0) continue;
    EXPECT_EQ(offset % 16, 0U);
    EXPECT_GE(offset, end);
    end = offset + bytes;
  }
  EXPECT_LE(end, total);
}

size_t most_input_bytes(const View& rows) { return rows.dtype == NG_E4M3 ? 0 : most_quantized_bytes(rows); }

void expect_good_workspace(const GemmPlan& plan, const GemmProblem& problem) {
  const Workspace at = workspace_for(plan, problem);
  if (is_empty(problem)) {
    EXPECT_EQ(at.bytes, 0U);
    return;
  }
  EXPECT_LE(at.bytes, most_input_bytes(problem.a) + kOwnWorkspace);
  expect_apart({{at.parts, needed_parts_bytes(launches(plan, problem))},
                {at.tokens, plan::input_bytes(problem.a, problem.a_scaling)}},
               at.bytes);
}

void expect_good_workspace(const LayerPlan& plan, const MaskedMoeProblem& layer) {
  const Workspace at = workspace_for(plan, layer);
  const size_t hidden = most_quantized_bytes(plan::hidden_view(layer, nullptr));
  EXPECT_LE(at.bytes, layer.x.rows == 0 ? 0 : most_input_bytes(layer.x) + hidden + kOwnWorkspace);
  expect_apart({{at.parts, needed_parts_bytes(launches(plan, layer))},
                {at.tokens, plan::input_bytes(layer.x, layer.token_scaling)},
                {at.hidden, hidden}},
               at.bytes);
}

void expect_good_workspace(const MoePlan& plan, const MoeProblem& layer) {
  const Workspace at = workspace_for(plan, layer);
  if (layer.tokens() == 0) {
    EXPECT_EQ(at.bytes, 0U);
    return;
  }
  EXPECT_LE(at.bytes, static_cast<size_t>(layer.workspace_limit()));
  EXPECT_LT(at.bytes, 1'000'000'000U);
  EXPECT_LE(plan.pass_tokens, layer.tokens());

  View tokens = layer.x;
  tokens.rows = plan.pass_tokens;
  const int64_t pairs = tokens.rows * layer.top_k();
  const size_t pair_tokens =
      layer.has_tokens_by_pair() ? most_quantized_bytes(view_of(kPerGroup, 1, pairs, layer.hidden())) : 0;
  expect_apart(
      {{at.parts, needed_parts_bytes(launches(plan, layer))},
       {at.tokens, plan::input_bytes(tokens, layer.token_scaling)},
       {at.hidden, most_quantized_bytes(view_of(kPerGroup, 1, pairs, layer.intermediate()))},
       {at.sort, sizeof(int) * kMaxSortCtas * layer.experts()},
       {at.offsets, sizeof(int) * (layer.experts() + 1)},
       {at.pair_rows, sizeof(int) * pairs},
       {at.row_tokens, sizeof(int) * pairs},
       {at.expert_outputs, std::max<size_t>(bytes_of(NG_BFLOAT16, pairs * layer.hidden()), pair_tokens)}},
      at.bytes);
}

template <class Plan, class Problem>
void expect_within_limits(const Plan& plan, const Problem& problem, const Device& device) {
  for (const Launch& launch : launches(plan, problem)) expect_launchable(launch, device);
  expect_good_workspace(plan, problem);
}

template <class Problem>
void expect_good_plans(const Problem& problem, const Device& device) {
  check_listed_plans(problem, device, [&](const auto& plan) {
    EXPECT_TRUE(plan::print(plan).starts_with("portable-"));
    expect_within_limits(plan, problem, device);
  });
}

TEST(PortablePlan, RandomCallsHavePlansWithinTheLimits) {
  for_random_calls(3000,
                   [](const auto& problem, const Device& device) { expect_good_plans(problem, device); });
}

TEST(PortablePlan, EmptyRealAndLargestCallsHavePlansWithinTheLimits) {
  for (const Card& card : kCards) {
    for (const Encoding& weights : kExpertEncodings) {
      SCOPED_TRACE(concat(card.name, ", weights ", describe(view_of(weights, 1, 128, 128))));
      for (const GemmShape& sizes : kGemms) expect_good_plans(gemm_of(sizes, kBf16, weights), card);
      for (const MaskedSizes& sizes : kMaskedLayers)
        expect_good_plans(masked_layer_of(sizes, kBf16, weights), card);
      for (LayerSizes sizes : kLayers) {
        sizes.weights = weights;
        for (const int64_t tokens : std::initializer_list<int64_t>{0, 1, 17, 131072, kMost / sizes.top_k}) {
          for (const bool weight_on_input : {false, true}) {
            MoeProblem layer = layer_of(sizes, tokens);
            layer.weight_on_input = weight_on_input;
            expect_good_plans(layer, card);
          }
        }
      }
    }
  }
}

TEST(PortablePlan, AnyForcedPlanIsRefusedOrKeepsItsFieldsAndTheLimits) {
  std::mt19937 random(1);
  int served = 0;
  for_random_calls(2000, [&](const auto& problem, const Device& device) {
    using Plan = decltype(choose_plan(problem, device));
    std::string text(Plan::kName);
    for (const auto& field : Plan::fields()) {
      const int value = field.name == "tile_m" ? one_of(random, {16, 32, 48, 64, 128})
                                               : between(random, field.least, std::min(field.most, 32));
      if (random() % 2 == 0) text += concat(' ', field.name, '=', value);
    }
    SCOPED_TRACE(text);
    try {
      const Plan asked = plan::parse<Plan>(text), plan = forced(problem, text, device);
      for (const auto& field : Plan::fields()) {
        if (asked.*field.member == plan::kOpen) continue;
        // Passes are evened out, so they may come out shorter.
        EXPECT_TRUE(field.name == "pass" ? plan.*field.member <= asked.*field.member
                                         : plan.*field.member == asked.*field.member)
            << field.name;
      }
      expect_within_limits(plan, problem, device);
      ++served;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("cannot serve"), std::string::npos) << error.what();
    }
  });
  EXPECT_GT(served, 1000);
}

TEST(PortablePlan, Int8HasPlansForBothTypesOfTokens) {
  for (const Encoding& weights : {kInt8PerRow, kInt8By128}) {
    for (const Encoding& tokens : {kBf16, Encoding{NG_FLOAT16, 1, 1}}) {
      for (const GemmShape& sizes : kGemms) {
        GemmProblem problem = gemm_of(sizes, tokens, weights);
        problem.a_scaling = {.weight_only = true};
        EXPECT_NO_THROW(choose_plan(problem, kL40S)) << describe(problem);
      }
    }
  }
}

TEST(PortablePlan, BatchInvariantNeverSplits) {
  int otherwise_split = 0;
  for_random_calls(500, [&](auto problem, const Device& device) {
    otherwise_split += launches(choose_plan(problem, device), problem).front().plan.split_k > 1 ? 1 : 0;
    problem.options.batch_invariant = true;
    for (const std::string& text : list_plans(problem, device)) {
      for (const Launch& launch : launches(forced(problem, text, device), problem))
        EXPECT_EQ(launch.plan.split_k, 1) << text;
    }
  });
  EXPECT_GT(otherwise_split, 100);
}

// Of a plan's fields, only the tile_m and the stages leave the order of every sum as it is.
TEST(PortablePlan, ExpectedRowsChangesNoSplitAndNoPass) {
  int steered = 0;
  for_random_calls(1000, [&](auto problem, const Device& device) {
    problem.options.expected_rows = 0;
    const auto unhinted = choose_plan(problem, device);
    for (const int rows : {1, 9, 40, 500, kMost}) {
      problem.options.expected_rows = rows;
      auto hinted = choose_plan(problem, device);
      steered += hinted.tile_m != unhinted.tile_m ? 1 : 0;
      hinted.tile_m = unhinted.tile_m;
      hinted.stages = unhinted.stages;
      EXPECT_EQ(plan::print(hinted), plan::print(unhinted)) << rows << " expected rows";
    }
  });
  EXPECT_GT(steered, 1000);
}

TEST(PortablePlan, FewRowsSplitKSoThatMostSmsHaveWork) {
  for (const Card& card : kCards) {
    for (const Encoding& weights : kExpertEncodings) {
      for (const int m : {1, 16, 64}) {
        for (const auto& [n, k] : {std::pair{1024, 8192}, {2112, 7168}, {4096, 4096}, {7168, 2048}}) {
          const GemmProblem problem = gemm_of({m, n, k}, kBf16, weights);
          const GemmPlan plan = choose_plan(problem, card);
          SCOPED_TRACE(concat(describe(problem), " on ", card.name, ": ", plan::print(plan)));
          EXPECT_GT(plan.split_k, 1);
          EXPECT_GT(schedule_for(plan, problem, 0).dense_tiles() * plan.split_k, card.sms / 2);
        }
      }
    }
    // One token has a M tile in each of its experts.
    const MoeProblem decode = layer_of(kDeepSeekTp8, 1);
    for (const auto& [plan, problem, channels] : launches(choose_plan(decode, card), decode))
      EXPECT_GT(decode.top_k() * schedule_for(plan, problem, channels).n_tiles.value * plan.split_k,
                card.sms / 2);

    EXPECT_EQ(choose_plan(gemm_of({4096, 4096, 7168}), card).split_k, 1);
    EXPECT_EQ(choose_plan(gemm_of({1, 2112, 7168}, kBf16, kPerBlock, {.max_sms = 8}), card).split_k, 1);
  }
}

// A unit is one part of one tile. The CTAs of any grid take them in turn, until one is past the last tile.
void check_units(const GemmSchedule& schedule, int tiles, int k_tiles) {
  std::vector<std::vector<Span>> parts(tiles);
  for (int unit = 0; schedule.first_tile(unit) < tiles; ++unit) {
    const KRange range = schedule.k_range(unit);
    std::vector<Span>& tile = parts.at(schedule.first_tile(unit));
    ASSERT_EQ(range.part, std::ssize(tile));
    tile.push_back({range.first, range.count});
  }
  for (const auto& tile : parts) {
    ASSERT_EQ(std::ssize(tile), schedule.split_k.value);
    ASSERT_TRUE(cover_once(tile, 0, k_tiles));
  }
}

void check_dense_tiles(const GemmSchedule& schedule) {
  std::vector<std::vector<Span>> columns(schedule.n_tiles.value);
  for (int index = 0; index < schedule.dense_tiles(); ++index) {
    const TilePlace tile = schedule.dense_tile(index);
    ASSERT_LE(tile.rows, schedule.row_tiling.tile_m);
    ASSERT_EQ(tile.first_row / kBandRows, (tile.first_row + tile.rows - 1) / kBandRows);
    columns.at(tile.n_tile).push_back({tile.first_row, tile.rows});
  }
  for (const auto& column : columns) ASSERT_TRUE(cover_once(column, 0, schedule.rows));
}

void walk(const Launch& launch, std::mt19937& random) {
  const auto& [plan, problem, channels] = launch;
  const GemmSchedule schedule = schedule_for(plan, problem, channels);
  ASSERT_EQ(schedule.rows, problem.a.rows);
  ASSERT_EQ(schedule.n_tiles.value, ceil_div(channels > 0 ? channels : problem.b.rows, kTileN));
  ASSERT_EQ(schedule.split_k.value, plan.split_k);
  check_units(schedule, schedule.dense_tiles(), static_cast<int>(ceil_div(problem.b.cols, kScaleBlock)));
  if (is_counted(problem.grouping)) {
    check_grouped_tiles(schedule, random_groups(problem, random));
  } else {
    check_dense_tiles(schedule);
  }
}

TEST(PortableSchedule, ListedPlansTakeEachTileAndEachKTileOnce) {
  constexpr int64_t kLongestWalk = 10'000'000;  // in outputs
  std::mt19937 random(2);
  int split_k = 0;
  for_random_calls(500, [&](const auto& problem, const Device& device) {
    for (const std::string& text : list_plans(problem, device)) {
      SCOPED_TRACE(text);
      for (const Launch& launch : launches(forced(problem, text, device), problem)) {
        const GemmProblem& gemm = launch.problem;
        const int64_t rows = gemm.a.groups * round_up(gemm.a.rows, kMaxTileM);
        if (is_empty(gemm) || rows * round_up(gemm.b.rows, kTileN) > kLongestWalk) continue;
        walk(launch, random);
        split_k += launch.plan.split_k > 1 ? 1 : 0;
      }
    }
  });
  EXPECT_GT(split_k, 300);
}

TEST(PortableSchedule, EverySplitOfEveryKUpToTenThousand) {
  std::mt19937 random(3);
  for (int split_k = 2; split_k <= kMaxSplitK; ++split_k) {
    for (int k = (split_k - 1) * kScaleBlock + 16; k <= 10000; k += 64) {
      const GemmProblem problem = gemm_of({20, 200, k});
      const GemmPlan plan = forced(problem, concat("portable-gemm split_k=", split_k), kL40S);
      ASSERT_NO_FATAL_FAILURE(walk({plan, problem, 0}, random)) << "K " << k << " in " << split_k;
    }
  }
}

TEST(PortablePlan, HopperPlansAndFieldsAreRefused) {
  const auto check = [](const auto& problem, const char* name) {
    for (const Card& card : kCards) {
      for (const char* text : {"sm90-gemm", "sm90-gemm tile_m=128", "sm90-tiles", "sm90-pairs", "cpu avx2"})
        expect_refusal(problem, text, concat("starts with ", name), card);
      for (const char* word : {"pair=2", "columns=256", "promote=0", "prefetch=1", "slab=2", "ring=2"})
        expect_refusal(problem, concat(name, ' ', word), "must be field=value", card);
      expect_refusal(problem, concat(name, " tile_m=144"), "tile_m=144; it must be from", card);
    }
  };
  check(gemm_of({256, 512, 1024}), "portable-gemm");
  check(masked_layer_of({4, 256, 1024, 512}), "portable-layer");
  check(layer_of(kDeepSeekTp8, 1), "portable-moe");
}

TEST(PortablePlan, PlanThatCannotServeTheCallIsRefusedWithItsRule) {
  const auto refused = [](const auto& problem, const char* text, const char* rule) {
    expect_refusal(problem, text, rule, kL40S);
  };
  const GemmProblem dense = gemm_of({256, 512, 1024});
  refused(dense, "portable-moe", "starts with portable-gemm");
  refused(dense, "portable-gemm tile_m=48", "tile_m must be");
  refused(dense, "portable-gemm split_k=9", "a K tile for each part");
  refused(dense, "portable-gemm tile_m=128 stages=6", "shared memory");
  EXPECT_EQ(forced(dense, "portable-gemm tile_m=128 stages=6", kCards.back()).stages, 6);
  refused(gemm_of({4096, 4096, 1024}), "portable-gemm split_k=2", "must fit 12 MB");

  const Options invariant{.batch_invariant = true};
  refused(gemm_of({1, 512, 1024}, kBf16, kPerBlock, invariant), "portable-gemm split_k=2", "batch_invariant");
  refused(masked_layer_of({4, 16, 1024, 512}, kBf16, kPerBlock, invariant), "portable-layer down_split_k=2",
          "batch_invariant");
  refused(layer_of(kDeepSeekTp8, 1, invariant), "portable-moe up_split_k=2", "batch_invariant");
}

}  // namespace
}  // namespace ng::portable
