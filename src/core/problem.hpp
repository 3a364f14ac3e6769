// What the back ends are asked to do. src/api builds these from checked arguments, so they are always valid.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "core/formats.hpp"

namespace ng {

// The scales of a quantised view: element (g, r, c) has the scale at (g, r / block_rows, c / block_cols).
struct Scales {
  void* data = nullptr;
  int64_t group_stride = 0, row_stride = 0, col_stride = 0;
  int64_t block_rows = 1, block_cols = 1;  // positive: a whole-axis block holds the axis's length
  ng_format dtype = NG_FLOAT32;            // only weights have others

  [[nodiscard]] NG_HOST_DEVICE float* floats() const { return static_cast<float*>(data); }
};

// [groups, rows, cols] with strides in elements. Missing leading axes have length 1; an absent optional
// tensor has no columns. An axis of length 1 has stride 0, unless it is the last.
struct View {
  void* data = nullptr;
  ng_format dtype = NG_FLOAT32;
  int64_t groups = 1, rows = 1, cols = 0;
  int64_t group_stride = 0, row_stride = 0, col_stride = 1;
  Scales scales{};

  [[nodiscard]] NG_HOST_DEVICE bool present() const { return cols > 0; }
  [[nodiscard]] NG_HOST_DEVICE int64_t offset(int64_t group, int64_t row, int64_t col) const {
    return group * group_stride + row * row_stride + col * col_stride;
  }
};

constexpr bool scales_vary_along_k(const View& operand) { return operand.scales.block_cols < operand.cols; }

// The B operand of a GEMM. Its format is read from the caller's declaration once, in src/api.
struct Weights : View {
  WeightFormat format = WeightFormat::kFp8;
  std::optional<Scales> zeros{}, global_scales{};  // only in weight-only calls

  // Whether the scales can wait until all of K is summed.
  [[nodiscard]] constexpr bool has_late_scales() const {
    return !is_group_scaled(format) && !scales_vary_along_k(*this);
  }
  [[nodiscard]] constexpr bool has_row_scales() const {
    return is_group_scaled(format) || (scales.block_rows == 1 && rows > 1);
  }
};

// Whether each row is a whole number of aligned 16-byte vectors.
inline bool has_vector_rows(const View& view) {
  const int64_t lengths = bytes_of(view.dtype, view.cols | view.row_stride | view.group_stride);
  return view.col_stride == 1 && (lengths | reinterpret_cast<intptr_t>(view.data)) % 16 == 0;
}

// Leaves the scales where they are.
inline View from_row(View view, int64_t row) {
  if (view.present()) view.data = static_cast<char*>(view.data) + bytes_of(view.dtype, row * view.row_stride);
  return view;
}

struct Options {
  bool batch_invariant = false;
  bool fast_accumulate = false;
  int max_sms = 0;        // 0: all
  int expected_rows = 0;  // 0: unknown
  std::string_view plan;  // empty: the library chooses

  [[nodiscard]] int sms_of(int sms) const { return max_sms > 0 ? std::min(max_sms, sms) : sms; }
};

struct Stream {
  void* handle = nullptr;
  bool portable = false;  // its kernels must do without what Ada lacks: early starts and clusters
};

struct Context {
  int device = NG_CPU;
  Stream stream;
  void* workspace = nullptr;  // 16-byte aligned
  size_t workspace_bytes = 0;
  void* (*allocate)(void* allocator, size_t bytes) = nullptr;  // see ng_context
  void* allocator = nullptr;

  // With the rest of the workspace.
  [[nodiscard]] Context after(size_t bytes) const {
    return {device, stream, static_cast<std::byte*>(workspace) + bytes, workspace_bytes - bytes};
  }
};

enum class ActivationKind {
  kSilu = NG_SILU,
  kGelu = NG_GELU,
  kGeluTanh = NG_GELU_TANH,
  kRelu2 = NG_RELU2,
  kSwigluOai = NG_SWIGLU_OAI,
  kSitu = NG_SITU,
};

// f(min(gate, limit)) x h(clamp(up, -limit, limit)), with the f and h of ng_activation.
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 0.0F, beta = 0.0F;  // of kSwigluOai and kSitu
  bool limit_after = false;         // the first factor is min(f(gate), limit)
  bool gated = true;                // otherwise there is no second factor
};

// A static scale on the device: one value, or one for each expert.
struct StaticScale {
  const float* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] NG_HOST_DEVICE bool present() const { return data != nullptr; }
  // Null if there is none.
  [[nodiscard]] NG_HOST_DEVICE const float* of(int64_t expert) const { return data + expert * stride; }
};

// How activations that are not e4m3 yet get their scales.
struct InputScaling {
  StaticScale static_scale;
  bool per_group = true;     // without one: 1 x 128 groups, or whole rows
  bool weight_only = false;  // they get none, and stay in 16 bits
};

enum class Grouping { kNone, kOffsets, kBands, kCounts };  // see ng_gemm_args

// Whether only the device knows how many rows each group has.
constexpr bool is_counted(Grouping grouping) {
  return grouping == Grouping::kOffsets || grouping == Grouping::kCounts;
}

inline constexpr int kBandRows = 128;

// a and b have contiguous rows that start on 16-byte boundaries; out has contiguous rows with any alignment.
// None of the three has a negative stride; bias, groups and all scales have any strides. N and the rows of a,
// over all groups, are below 2^31; either may be 0. b has 1 to kMaxExperts groups. K is a positive multiple
// of 16 and of a group of group-scaled weights, at most 2^20.
// A scale of `a` covers 1, 128 or all rows, and 128 or all columns. bias has one row, or one for each group.
struct GemmProblem {
  View a;
  Weights b;
  View bias, out;
  Grouping grouping = Grouping::kNone;
  View groups;  // the offsets, bands' groups or counts
  InputScaling a_scaling;
  Options options;
  View add{};  // optional, without groups: in out's dtype and with any strides; may be out

  [[nodiscard]] constexpr bool weight_only() const { return a_scaling.weight_only; }
  [[nodiscard]] constexpr MmaType mma_type() const {
    if (!weight_only()) return MmaType::kE4m3;
    return a.dtype == NG_FLOAT16 ? MmaType::kFloat16 : MmaType::kBfloat16;
  }
};

inline bool is_empty(const GemmProblem& problem) { return problem.a.rows == 0 || problem.b.rows == 0; }

// gate_up and down have one format and one kind of block, and contiguous rows on 16-byte boundaries.
struct Experts {
  Weights gate_up, down;
  InputScaling token_scaling;
  StaticScale hidden_scale;  // without one, the hidden activations are in 1 x 128 groups
  Activation activation{};
  View gate_up_bias, down_bias;  // optional, with a row for each expert and any strides
  bool interleaved = false;      // never with FP8 in 128 x 128 blocks

  [[nodiscard]] bool weight_only() const { return token_scaling.weight_only; }  // for both GEMMs

  // Channel c has row c x channel_step() of gate_up as its gate, and the row up_offset() later as its up.
  [[nodiscard]] int channel_step() const { return interleaved ? 2 : 1; }
  [[nodiscard]] int up_offset() const { return !activation.gated ? 0 : interleaved ? 1 : intermediate(); }

  [[nodiscard]] int experts() const { return static_cast<int>(down.groups); }
  [[nodiscard]] int hidden() const { return static_cast<int>(down.rows); }
  [[nodiscard]] int intermediate() const { return static_cast<int>(down.cols); }
};

// x and out have contiguous rows that start on 16-byte boundaries.
struct MaskedMoeProblem : Experts {
  View x, counts, out;
  Options options;
};

// x, add and out have contiguous rows that start on 16-byte boundaries.
// weights, ids, expert_map and all scales have any strides.
struct MoeProblem : Experts {
  View x, weights, ids, expert_map, add, out;
  float routed_scale = 1.0F;
  Options options;
  // The router's weight multiplies the token's scales, or its values before a static scale quantises them.
  bool weight_on_input = false;
  // In a block. The ids are local already, and were chosen among this many.
  int64_t router_experts = 0;
  // If set, it stands in for the last expert, which the tensors above count but do not hold.
  const Experts* shared = nullptr;

  // Whether a token's experts get different e4m3 values or scales.
  [[nodiscard]] bool has_tokens_by_pair() const {
    return weight_on_input || token_scaling.static_scale.stride != 0;
  }

  [[nodiscard]] int64_t tokens() const { return x.rows; }
  [[nodiscard]] int top_k() const { return static_cast<int>(ids.cols); }
  [[nodiscard]] int shared_experts() const { return shared != nullptr ? 1 : 0; }
  [[nodiscard]] int64_t global_experts() const {
    return expert_map.present() ? expert_map.cols : router_experts > 0 ? router_experts : experts();
  }

  // The promised bound. A plan that would need more takes the tokens in several passes.
  [[nodiscard]] int64_t workspace_limit() const {
    const double channel = weight_only() ? 2.0 : 1.1;
    const double per_token = top_k() * (2.0 * hidden() + channel * intermediate() + 16) + 1.1 * hidden();
    return static_cast<int64_t>(std::min(static_cast<double>(tokens()) * per_token + 16e6, 999e6));
  }
};

// x and out have contiguous rows, with any length and alignment. A block's side is 1, 128 or an axis.
// A 4-bit out has whole groups, and rows that start on 16-byte boundaries. Only MXFP4 has scales that are not
// FP32; they are dynamic, and it takes no pow2.
struct QuantizeProblem {
  View x, out, counts;
  bool static_scale = false;
  bool pow2 = false;
  float amax_limit = 0.0F;  // 0: none
  float amax_floor = 0.0F;
};

// Rows as in QuantizeProblem. out is e4m3, or has gate_up's dtype.
struct ActivationProblem {
  View gate_up, out, counts;
  Activation activation{};
  bool pow2 = false;
};

}  // namespace ng
