#include "model.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace ng::test {
namespace {

double nearest_e4m3(double value) {
  if (value == 0) return 0;
  value = std::clamp(value, -448.0, 448.0);
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), -6) - 3);
  return std::nearbyint(value / step) * step;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activate(int32_t activation, double x, double alpha) {
  switch (activation) {
    case NG_SILU:
      return x * sigmoid(x);
    case NG_GELU:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case NG_GELU_TANH:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case NG_RELU2:
      return x > 0 ? x * x : 0;
    case NG_SWIGLU_OAI:
      return x * sigmoid(alpha * x);
    default:
      return alpha * std::tanh(x / alpha) * sigmoid(x);
  }
}

}  // namespace

void quantize_groups(std::vector<double>& values, size_t width, const float* static_scale) {
  for (size_t first = 0; first < values.size(); first += width) {
    const size_t end = std::min(first + width, values.size());
    float amax = 0;
    for (size_t i = first; i < end; ++i) amax = std::max(amax, static_cast<float>(std::abs(values[i])));
    const float scale = static_scale != nullptr ? *static_scale : std::max(amax / 448, 0x1p-126F);
    for (size_t i = first; i < end; ++i) {
      values[i] = nearest_e4m3(static_cast<float>(values[i]) * (1 / scale)) * scale;
    }
  }
}

std::vector<double> quantized_input(const HostTensor& input, int64_t group, int64_t row,
                                    const HostTensor& weights, const float* static_scale) {
  std::vector<double> values = input.row(group, row);
  const bool per_block = weights.block[0] == 128 && weights.block[1] == 128;
  if (input.format != NG_E4M3) quantize_groups(values, per_block ? 128 : values.size(), static_scale);
  return values;
}

double dot(const HostTensor& matrix, int64_t group, int64_t row, const std::vector<double>& input) {
  double sum = 0;
  for (int64_t col = 0; col < std::ssize(input); ++col)
    sum += matrix.dequantized(group, row, col) * input[col];
  return sum;
}

double gated(int32_t activation, double limit, double gate, double up, const ng_expert_extras& extras) {
  if (limit == 0) limit = INFINITY;
  const bool situ = activation == NG_SITU;
  const double alpha = extras.alpha != nullptr ? *extras.alpha : situ ? 4 : 1.702;
  const double beta = extras.beta != nullptr ? *extras.beta : situ ? 25 : 1;
  gate = extras.limit_after != 0 ? std::min(activate(activation, gate, alpha), limit)
                                 : activate(activation, std::min(gate, limit), alpha);
  if (extras.ungated != 0) return gate;
  up = std::clamp(up, -limit, limit);
  return gate * (situ ? beta * std::tanh(up / beta) : activation == NG_SWIGLU_OAI ? up + beta : up);
}

double relative_error(const std::vector<double>& actual, const std::vector<double>& expected) {
  double error = 0;
  double norm = 1e-60;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

}  // namespace ng::test
