// What the back ends are asked to do. src/api builds these from checked arguments, so they are always valid.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/arithmetic.hpp"
#include "narrowgauge.h"

namespace ng {

NG_HOST_DEVICE constexpr int element_bytes(ng_format format) {
  switch (format) {
    case NG_E4M3:
      return 1;
    case NG_BFLOAT16:
    case NG_FLOAT16:
      return 2;
    case NG_INT64:
      return 8;
    default:
      return 4;
  }
}

// The scales of an e4m3 view: element (g, r, c) has the scale at (g, r / block_rows, c / block_cols).
struct Scales {
  float* data = nullptr;
  int64_t group_stride = 0, row_stride = 0, col_stride = 0;
  int64_t block_rows = 1, block_cols = 1;  // positive: a whole-axis block holds the axis's length
};

// [groups, rows, cols] with strides in elements. Missing leading axes have length 1; an absent optional
// tensor has no columns. An axis of length 1 has stride 0, unless it is the last.
struct View {
  void* data = nullptr;
  ng_format format = NG_FLOAT32;
  int64_t groups = 1, rows = 1, cols = 0;
  int64_t group_stride = 0, row_stride = 0, col_stride = 1;
  Scales scales;

  [[nodiscard]] NG_HOST_DEVICE bool present() const { return cols > 0; }
  [[nodiscard]] NG_HOST_DEVICE int64_t offset(int64_t group, int64_t row, int64_t col) const {
    return group * group_stride + row * row_stride + col * col_stride;
  }
};

struct Options {
  bool batch_invariant = false;
  bool fast_accumulate = false;
  int max_sms = 0;        // 0: all
  int expected_rows = 0;  // 0: unknown
  std::string_view plan;  // empty: the library chooses
};

struct Context {
  int device = NG_CPU;
  void* stream = nullptr;
  void* workspace = nullptr;  // 16-byte aligned
  size_t workspace_bytes = 0;
};

// x, gate_up, down, add and out have contiguous rows that start on 16-byte boundaries.
// weights, ids, expert_map and all scales have any strides.
struct MoeProblem {
  View x, gate_up, down, weights, ids, expert_map, add, out;
  const float* token_scale = nullptr;
  const float* hidden_scale = nullptr;
  float routed_scale = 1.0F;
  ng_activation activation = NG_SILU;
  float limit = 0.0F;  // 0: none
  Options options;

  [[nodiscard]] int64_t tokens() const { return x.rows; }
  [[nodiscard]] int top_k() const { return static_cast<int>(ids.cols); }
  [[nodiscard]] int experts() const { return static_cast<int>(down.groups); }
  [[nodiscard]] int64_t global_experts() const { return expert_map.present() ? expert_map.cols : experts(); }
  [[nodiscard]] int hidden() const { return static_cast<int>(down.rows); }
  [[nodiscard]] int intermediate() const { return static_cast<int>(down.cols); }

  // The promised bound. A plan that would need more takes the tokens in several passes.
  [[nodiscard]] int64_t workspace_limit() const {
    const double per_token = top_k() * (2.0 * hidden() + 1.1 * intermediate() + 16) + 1.1 * hidden();
    return static_cast<int64_t>(std::min(static_cast<double>(tokens()) * per_token + 16e6, 999e6));
  }
};

// x and out have contiguous rows, with any length and alignment. A block's side is 1, 128 or an axis.
struct QuantizeProblem {
  View x, out, counts;
  bool static_scale = false;
  bool pow2 = false;
  float amax_limit = 0.0F;  // 0: none
};

// Any strides.
struct RouteProblem {
  View logits, bias, weights, ids;
  ng_scoring scoring = NG_SOFTMAX;
  bool renormalize = false;
  int groups = 1, top_groups = 1;
  float scale = 1.0F;
};

}  // namespace ng
