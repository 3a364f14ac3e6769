// GPUs and problems for the tests of Hopper's plans. A plan reads shapes alone, so no view here has data.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "host_tensor.hpp"
#include "plan/sm90_device.hpp"

namespace ng::sm90 {

using test::Encoding;

inline constexpr int64_t kTwoTo31 = int64_t{1} << 31;

inline constexpr Device kH100{132, 232448, 50 << 20, {0, 132, 66, 40, 30}};
// Then a PCIe card, an H20, a partition with no room for the largest cluster, and one with a single SM.
inline constexpr std::array kDevices{kH100, Device{114, 232448, 50 << 20, {0, 114, 57, 35, 26}},
                                     Device{78, 232448, 60 << 20, {0, 78, 39, 24, 16}},
                                     Device{16, 232448, 25 << 18, {0, 16, 8, 4, 0}},
                                     Device{1, 232448, 1 << 20, {0, 1}}};

inline constexpr std::array kExpertEncodings{test::kPerBlock, test::kPerRow, test::kInt4By128,
                                             test::kInt4By64};
inline constexpr Encoding kBf16{NG_BFLOAT16, 1, 1};

inline View view_of(const Encoding& encoding, int64_t groups, int64_t rows, int64_t cols) {
  const auto side = [](int64_t block, int64_t length) {
    return block == NG_WHOLE_AXIS ? std::max<int64_t>(length, 1) : block;
  };
  return {.format = encoding.format,
          .groups = groups,
          .rows = rows,
          .cols = cols,
          .scales = {.block_rows = side(encoding.block_rows, rows),
                     .block_cols = side(encoding.block_cols, cols)}};
}

// The next K that weights of this encoding may have.
inline int64_t valid_depth(const Encoding& weights, int64_t k) {
  return weights.format == NG_INT4 ? round_up(k, weights.block_cols) : k;
}

inline InputScaling scaling_for(const Encoding& weights) {
  return {.per_group = weights.block_rows == kScaleBlock && weights.block_cols == kScaleBlock};
}

inline Experts experts_of(const Encoding& weights, int64_t experts, int64_t hidden, int64_t intermediate) {
  hidden = valid_depth(weights, hidden);
  intermediate = valid_depth(weights, intermediate);
  return {.gate_up = view_of(weights, experts, 2 * intermediate, hidden),
          .down = view_of(weights, experts, hidden, intermediate),
          .token_scaling = scaling_for(weights)};
}

struct LayerSizes {
  int64_t experts, top_k, hidden, intermediate;
  Encoding weights = test::kPerBlock;
};

inline MoeProblem layer_of(const LayerSizes& sizes, int64_t tokens, const Options& options = {}) {
  MoeProblem problem{experts_of(sizes.weights, sizes.experts, sizes.hidden, sizes.intermediate)};
  problem.x = view_of(kBf16, 1, tokens, problem.hidden());
  problem.ids = {.rows = tokens, .cols = sizes.top_k};
  problem.options = options;
  return problem;
}

struct ProductSizes {
  int64_t m, n, k;  // m: of each group, where there are counts
  Grouping grouping = Grouping::kNone;
  int64_t groups = 1;
};

inline GemmProblem product_of(const ProductSizes& sizes, const Encoding& a = test::kPerGroup,
                              const Encoding& b = test::kPerBlock, const Options& options = {}) {
  const int64_t k = valid_depth(b, sizes.k);
  return {.a = view_of(a, sizes.grouping == Grouping::kCounts ? sizes.groups : 1, sizes.m, k),
          .b = view_of(b, sizes.groups, sizes.n, k),
          .grouping = sizes.grouping,
          .a_scaling = scaling_for(b),
          .options = options};
}

inline std::string describe(const View& view) {
  return concat("format ", view.format, " [", view.groups, ", ", view.rows, ", ", view.cols,
                "] in blocks of ", view.scales.block_rows, " x ", view.scales.block_cols);
}

inline std::string describe(const GemmProblem& problem, const Device& device) {
  return concat("a: ", describe(problem.a), ", b: ", describe(problem.b), ", grouping ",
                static_cast<int>(problem.grouping), ", on ", device.blocks_for(problem.options), " of ",
                device.sms, " SMs");
}

template <class Problem>
auto forced(Problem problem, const std::string& text, const Device& device = kH100) {
  problem.options.plan = text;
  return choose_plan(problem, device);
}

template <class Problem>
void expect_refusal(const Problem& problem, const std::string& text, const std::string& reason,
                    const Device& device = kH100) {
  try {
    forced(problem, text, device);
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

// The group that owns a row tile, for locate_tile.
inline auto group_finder(const std::vector<int>& tile_begin) {
  return [&tile_begin](int row_tile) {
    return static_cast<int>(std::ranges::upper_bound(tile_begin, row_tile) - tile_begin.begin()) - 1;
  };
}

}  // namespace ng::sm90
