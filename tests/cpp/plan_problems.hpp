// Problems for the tests of every GPU's plans. A plan reads shapes alone, so no view here has data.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "api/kinds.hpp"
#include "core/error.hpp"
#include "core/problem.hpp"
#include "host_tensor.hpp"
#include "plan/plan_text.hpp"

namespace ng::test {

inline constexpr int64_t kTwoTo31 = int64_t{1} << 31;
inline constexpr int kMost = kTwoTo31 - 1;
inline constexpr int64_t kDeepest = 1 << 20;
inline constexpr size_t kOwnWorkspace = 32'000'000;  // that a GEMM may need beside its quantised activations

inline constexpr std::array kExpertEncodings{kPerBlock, kPerRow, kInt4By128, kInt4By64,
                                             kInt4By32, kMxfp4,  kMxfp8};
inline constexpr Encoding kBf16{NG_BFLOAT16, 1, 1};
inline constexpr std::array kWeights{kPerBlock, kPerGroup, kPerRow, kPerTensor, kInt4By128,
                                     kInt4By64, kInt4By32, kMxfp4,  kMxfp8,     kMxfp8Squares};
inline constexpr std::array kActivations{kPerGroup, kPerBlock, kPerRow, kPerTensor, kBf16};

inline View view_of(const Encoding& encoding, int64_t groups, int64_t rows, int64_t cols) {
  const auto side = [](int64_t block, int64_t length) {
    return block == NG_WHOLE_AXIS ? std::max<int64_t>(length, 1) : block;
  };
  return {.dtype = encoding.format,
          .groups = groups,
          .rows = rows,
          .cols = cols,
          .scales = {.col_stride = 1,
                     .block_rows = side(encoding.block_rows, rows),
                     .block_cols = side(encoding.block_cols, cols),
                     .dtype = encoding.scale_format}};
}

inline Weights weights_of(const Encoding& encoding, int64_t groups, int64_t rows, int64_t cols) {
  const auto* info = std::ranges::find_if(kFormats, [&](const FormatInfo& row) {
    return api::dtype_of(row.decoder) == encoding.format &&
           std::ranges::count(row.block_k, encoding.block_cols) > 0;
  });
  return {view_of(encoding, groups, rows, cols), info->format};
}

// The next K that weights of this encoding may have.
inline int64_t valid_depth(const Encoding& weights, int64_t k) {
  return has_whole_groups(weights) ? round_up(k, weights.block_cols) : k;
}

inline InputScaling scaling_for(const Encoding& weights) {
  return {.per_group = weights.block_rows == kScaleBlock && weights.block_cols == kScaleBlock};
}

inline Experts experts_of(const Encoding& weights, int64_t experts, int64_t hidden, int64_t intermediate) {
  hidden = valid_depth(weights, hidden);
  intermediate = valid_depth(weights, intermediate);
  return {.gate_up = weights_of(weights, experts, 2 * intermediate, hidden),
          .down = weights_of(weights, experts, hidden, intermediate),
          .token_scaling = scaling_for(weights)};
}

struct LayerSizes {
  int64_t experts, top_k, hidden, intermediate;
  Encoding weights = kPerBlock;
};

inline MoeProblem layer_of(const LayerSizes& sizes, int64_t tokens, const Options& options = {}) {
  MoeProblem problem{experts_of(sizes.weights, sizes.experts, sizes.hidden, sizes.intermediate)};
  problem.x = view_of(kBf16, 1, tokens, problem.hidden());
  problem.ids = {.rows = tokens, .cols = sizes.top_k};
  problem.options = options;
  return problem;
}

struct GemmShape {
  int64_t m, n, k;  // m: of each group, where there are counts
  Grouping grouping = Grouping::kNone;
  int64_t groups = 1;
};

inline GemmProblem gemm_of(const GemmShape& sizes, const Encoding& a = kPerGroup,
                           const Encoding& b = kPerBlock, const Options& options = {}) {
  const int64_t k = valid_depth(b, sizes.k);
  return {.a = view_of(a, sizes.grouping == Grouping::kCounts ? sizes.groups : 1, sizes.m, k),
          .b = weights_of(b, sizes.groups, sizes.n, k),
          .grouping = sizes.grouping,
          .a_scaling = scaling_for(b),
          .options = options};
}

struct WeightOnlyCase {
  Encoding weights, tokens = kBf16;
};

inline constexpr auto kWeightOnlyCases =
    std::to_array<WeightOnlyCase>({{kPerBlock},
                                   {kPerRow},
                                   {kMxfp8},
                                   {kMxfp4},
                                   {kNvfp4},
                                   {kInt4By128},
                                   {{NG_INT4, 1, 32}},
                                   {{NG_INT4, 1, 32, NG_FLOAT16}, {NG_FLOAT16, 1, 1}}});

// Gives weights the tables that need the most shared memory: rows at odd strides, and int4's zero points.
inline void make_bulky(Weights& weights) {
  weights.scales.row_stride = ceil_div(weights.cols, weights.scales.block_cols) | 1;
  if (weights.dtype != NG_INT4) return;
  weights.zeros = weights.scales;
  weights.zeros->dtype = NG_INT8;
}

inline void make_weight_only(Experts& experts) {
  experts.token_scaling = {.weight_only = true};
  make_bulky(experts.gate_up);
  make_bulky(experts.down);
}

inline std::string describe(const View& view) {
  return concat("dtype ", view.dtype, " [", view.groups, ", ", view.rows, ", ", view.cols, "] in blocks of ",
                view.scales.block_rows, " x ", view.scales.block_cols);
}

inline std::string describe(const GemmProblem& problem) {
  return concat("a: ", describe(problem.a), ", b: ", describe(problem.b), ", grouping ",
                static_cast<int>(problem.grouping));
}

// Empty, small and real GEMMs, then the largest whose operands a GPU could hold.
inline constexpr auto kGemms = std::to_array<GemmShape>({{0, 512, 512},
                                                         {512, 0, 512},
                                                         {0, 0, 16},
                                                         {1, 1, 16},
                                                         {1, 2112, 7168},
                                                         {16, 7168, 256},
                                                         {33, 24576, 1536},
                                                         {64, 576, 7168},
                                                         {129, 135, 400},
                                                         {256, 512, 16384},
                                                         {4096, 7168, 2048},
                                                         {1, 1, kDeepest},
                                                         {16384, 16384, kDeepest},
                                                         {kMost, 1, 16},
                                                         {kMost - 200, 16, 16},
                                                         {1, kMost, 16},
                                                         {16, kMost - 200, 16},
                                                         {1 << 18, 1 << 18, 128},
                                                         {0, 512, 512, Grouping::kOffsets, 8},
                                                         {3, 16, 16, Grouping::kOffsets, 1024},
                                                         {4096, 4096, 7168, Grouping::kOffsets, 32},
                                                         {1 << 18, 512, 4096, Grouping::kOffsets, 1024},
                                                         {kMost, 16, 16, Grouping::kOffsets, 1024},
                                                         {8, kMost, 16, Grouping::kOffsets, 2},
                                                         {0, 512, 512, Grouping::kBands, 8},
                                                         {70, 264, 1040, Grouping::kBands, 1024},
                                                         {1 << 18, 4096, 2048, Grouping::kBands, 1024},
                                                         {kMost, 16, 16, Grouping::kBands, 3},
                                                         {0, 512, 512, Grouping::kCounts, 8},
                                                         {64, 0, 512, Grouping::kCounts, 8},
                                                         {1, 16, kDeepest, Grouping::kCounts, 1024},
                                                         {1024, 4096, 7168, Grouping::kCounts, 32},
                                                         {kMost, 16, 16, Grouping::kCounts, 1},
                                                         {kMost / 1024, 16, 16, Grouping::kCounts, 1024}});

struct MaskedSizes {
  int64_t experts, capacity, hidden, intermediate;
};

inline constexpr auto kMaskedLayers = std::to_array<MaskedSizes>({{8, 0, 512, 256},
                                                                  {1, 1, 16, 16},
                                                                  {32, 16, 7168, 2048},
                                                                  {4, 1024, 7168, 2048},
                                                                  {1024, 70, 4096, 16},
                                                                  {1024, 300, 16, 4096},
                                                                  {1024, 300, 2064, 1424},
                                                                  {2, 128, kDeepest, 16},
                                                                  {2, 128, 16, kDeepest},
                                                                  {1024, kMost / 1024, 16, 16}});

inline MaskedMoeProblem masked_layer_of(const MaskedSizes& sizes, const Encoding& x = kBf16,
                                        const Encoding& weights = kPerBlock, const Options& options = {}) {
  MaskedMoeProblem layer{experts_of(weights, sizes.experts, sizes.hidden, sizes.intermediate)};
  layer.x = view_of(x, sizes.experts, sizes.capacity, layer.hidden());
  layer.options = options;
  return layer;
}

inline constexpr LayerSizes kDeepSeekTp8{256, 8, 7168, 256};
inline constexpr std::array kLayers{kDeepSeekTp8,
                                    LayerSizes{256, 8, 7168, 2048},
                                    LayerSizes{128, 8, 2048, 768},
                                    LayerSizes{8, 2, 4096, 14336},
                                    LayerSizes{60, 7, 2064, 1424},
                                    LayerSizes{1, 1, 16, 16},
                                    LayerSizes{1024, 1, 16, 16},
                                    LayerSizes{1024, 32, 16, 16},
                                    LayerSizes{3, 31, 272, 144},
                                    LayerSizes{1024, 32, 16384, 65536},
                                    LayerSizes{64, 1, 8192, 32768},
                                    LayerSizes{4, 32, 16, 1 << 20},
                                    LayerSizes{4, 32, 1 << 20, 16},
                                    LayerSizes{1024, 32, 1 << 20, 1 << 20}};

// Whole groups of 128 in each row, and their scales in fours.
inline size_t most_quantized_bytes(const View& rows) {
  const int64_t groups = ceil_div(rows.cols, kScaleBlock);
  return rows.groups * rows.rows * (groups * kScaleBlock + round_up(groups, 4) * sizeof(float));
}

template <class Problem, class Device>
auto forced(Problem problem, const std::string& text, const Device& device) {
  problem.options.plan = text;
  return choose_plan(problem, device);
}

template <class Plan>
std::string text_of(const Plan& plan) {
  return plan::print(plan);
}

template <class... Kinds>
std::string text_of(const std::variant<Kinds...>& plan) {
  return std::visit([](const auto& kind) { return plan::print(kind); }, plan);
}

// The listed plans start with the chosen one, are distinct and parse back. Calls check(plan) for each.
template <class Problem, class Device, class Check>
void check_listed_plans(const Problem& problem, const Device& device, Check check) {
  const std::vector<std::string> plans = list_plans(problem, device);
  ASSERT_FALSE(plans.empty());
  EXPECT_EQ(plans.front(), text_of(choose_plan(problem, device)));
  EXPECT_EQ(std::set(plans.begin(), plans.end()).size(), plans.size());
  for (const std::string& text : plans) {
    SCOPED_TRACE(text);
    const auto plan = forced(problem, text, device);
    EXPECT_EQ(text_of(plan), text);
    check(plan);
  }
}

template <class Problem, class Device>
void expect_refusal(const Problem& problem, const std::string& text, const std::string& reason,
                    const Device& device) {
  try {
    test::forced(problem, text, device);
    ADD_FAILURE() << '"' << text << "\" was taken";
  } catch (const Error& error) {
    const std::string message = error.what();
    EXPECT_EQ(error.status(), NG_INVALID_ARGUMENT);
    EXPECT_TRUE(message.starts_with("options.plan")) << message;
    EXPECT_NE(message.find(reason), std::string::npos) << message << "\ndoes not say: " << reason;
  }
}

inline int between(std::mt19937& random, int least, int most) {
  return least + static_cast<int>(random() % static_cast<unsigned>(most - least + 1));
}

template <class T>
T one_of(std::mt19937& random, std::initializer_list<T> values) {
  return values.begin()[random() % values.size()];
}

}  // namespace ng::test
