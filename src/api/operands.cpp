#include "api/operands.hpp"

#include <limits>

#include "core/error.hpp"

namespace ng::api {
namespace {

constexpr int64_t kDepthMultiple = 16;
constexpr int64_t kMaxDepth = int64_t{1} << 20;  // keeps one token's workspace under 1 GB

Tensor read_operand(const ng_tensor* given, const char* name, Formats formats, int rank) {
  const Tensor tensor = read_tensor(given, name, formats, rank);
  require(tensor.format != NG_E4M3 || given->block[1] != 1, name, " has block (", given->block[0],
          ", 1); a scale of ", name, " must cover 128 columns or the whole row");
  return tensor;
}

}  // namespace

Tensor read_activations(const ng_tensor* given, const char* name, int rank) {
  return read_operand(given, name, kHalfFormats | only(NG_E4M3), rank);
}

Tensor read_weights(const ng_tensor* given, const char* name, int rank) {
  return read_operand(given, name, kScaledFormats, rank);
}

void require_depth(const Tensor& tensor, int64_t depth, const char* meaning) {
  require(depth > 0 && depth % kDepthMultiple == 0 && depth <= kMaxDepth, tensor.name, " has ", meaning,
          " = ", depth, "; it must be a positive multiple of ", kDepthMultiple, ", at most ", kMaxDepth);
}

void require_group_count(const Tensor& weights, const char* noun) {
  require(weights.groups >= 1 && weights.groups <= kMaxExperts, weights.name, " has ", weights.groups, " ",
          noun, "; it must have 1 to ", kMaxExperts);
}

void require_countable_rows(const Tensor& tensor) {
  const int64_t rows = tensor.groups * tensor.rows;
  require(rows <= std::numeric_limits<int32_t>::max(), tensor.name, " has ", rows,
          " rows in all; it must have fewer than 2^31");
}

const float* read_static_scale(const float* scale, const char* name) {
  require(reinterpret_cast<uintptr_t>(scale) % sizeof(float) == 0, name, " is at ", scale,
          "; it must be aligned to 4 bytes");
  return scale;
}

InputScaling read_input_scaling(const Tensor& activations, const ng_tensor& weights,
                                const float* static_scale, const char* scale_name) {
  require(static_scale == nullptr || activations.format != NG_E4M3, scale_name, " is set and ",
          activations.name, " is e4m3; e4m3 activations bring their own scales");
  return {.static_scale = read_static_scale(static_scale, scale_name),
          .per_group = weights.block[0] == kScaleBlock && weights.block[1] == kScaleBlock};
}

Tensor read_counts(const ng_tensor* given, const Tensor& counted, const char* meaning) {
  const Tensor counts = read_tensor(given, "counts", kIndexFormats, 1);
  require_shape(counts, {counted.groups}, meaning);
  return counts;
}

ng_activation read_activation(int32_t activation) {
  require(activation >= NG_SILU && activation <= NG_GELU_TANH, "activation is ", activation,
          "; it must be NG_SILU (0), NG_GELU (1) or NG_GELU_TANH (2)");
  return static_cast<ng_activation>(activation);
}

float read_limit(float limit, const char* name) {
  require(limit >= 0.0F, name, " is ", limit, "; it must be positive, or 0 for none");
  return limit;
}

}  // namespace ng::api
