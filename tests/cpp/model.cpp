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

double activate(int32_t activation, double x) {
  if (activation == NG_SILU) return x / (1 + std::exp(-x));
  if (activation == NG_GELU) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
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

double gated(int32_t activation, double limit, double gate, double up) {
  if (limit == 0) limit = INFINITY;
  return activate(activation, std::min(gate, limit)) * std::clamp(up, -limit, limit);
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
