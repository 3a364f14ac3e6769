#include "layer.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <sstream>

namespace ng::test {
namespace {

double nearest_e4m3(double value) {
  value = std::clamp(value, -448.0, 448.0);
  const double step = std::ldexp(1.0, std::max(std::ilogb(value), -6) - 3);
  return std::nearbyint(value / step) * step;
}

void quantize_groups(std::vector<double>& values, const float* static_scale) {
  for (size_t first = 0; first < values.size(); first += 128) {
    const size_t end = std::min(first + 128, values.size());
    float amax = 0;
    for (size_t i = first; i < end; ++i) amax = std::max(amax, static_cast<float>(std::abs(values[i])));
    const float scale = static_scale != nullptr ? *static_scale : std::max(amax / 448, 0x1p-126F);
    for (size_t i = first; i < end; ++i)
      values[i] = nearest_e4m3(static_cast<float>(values[i]) * (1 / scale)) * scale;
  }
}

double activate(int32_t activation, double x) {
  if (activation == NG_SILU) return x / (1 + std::exp(-x));
  if (activation == NG_GELU) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double dot(const HostTensor& matrix, int64_t expert, int64_t row, const std::vector<double>& input) {
  double sum = 0;
  for (int64_t col = 0; col < std::ssize(input); ++col)
    sum += matrix.dequantized(expert, row, col) * input[col];
  return sum;
}

}  // namespace

Layer::Layer(const LayerShape& sizes)
    : shape(sizes),
      x(sizes.format, {sizes.tokens, sizes.hidden}),
      gate_up(NG_E4M3, {sizes.experts, 2 * sizes.intermediate, sizes.hidden}),
      down(NG_E4M3, {sizes.experts, sizes.hidden, sizes.intermediate}),
      weights(NG_FLOAT32, {sizes.tokens, sizes.top_k}),
      ids(NG_INT32, {sizes.tokens, sizes.top_k}),
      out(sizes.format, {sizes.tokens, sizes.hidden}),
      args{.size = sizeof(ng_moe_args),
           .x = &x,
           .gate_up = &gate_up,
           .down = &down,
           .weights = &weights,
           .ids = &ids,
           .out = &out,
           .options = &options} {
  x.fill(1);
  gate_up.fill(1);
  down.fill(1);
  std::fill(gate_up.scales.begin(), gate_up.scales.end(), 0.125F);
  for (int64_t index = 0; index < std::ssize(down.scales); ++index) {
    const int64_t expert = index / down.scale_strides[0];
    down.scales[index] = static_cast<float>(expert + 1) / 32768;
  }
  weights.fill(0.5);
  for (int64_t slot = 0; slot < ids.count(); ++slot) ids.set(slot, static_cast<double>(slot % sizes.top_k));
  out.fill(NAN);
}

void Layer::randomize(unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> factor(0.5, 2.0);
  std::uniform_int_distribution<int> expert(-1, static_cast<int>(shape.experts));
  x.fill_with([&] { return normal(random); });
  for (HostTensor* matrix : {&gate_up, &down}) {
    matrix->fill_with([&] { return 100 * normal(random); });
    for (float& scale : matrix->scales)
      scale = static_cast<float>(factor(random) / 100 / std::sqrt(matrix->shape[2]));
  }
  weights.fill_with([&] { return factor(random); });
  ids.fill_with([&] { return expert(random); });
}

ng_status Layer::run() {
  constexpr size_t kGuard = 256;
  constexpr uint8_t kPoison = 0xFF;
  ng_context context = cpu_context();
  const ng_status query = ng_moe_workspace(&args, NG_CPU, &context.workspace_bytes);
  Bytes memory(context.workspace_bytes + 3 * kGuard, kPoison);
  uint8_t* workspace = memory.data() + kGuard + (16 - reinterpret_cast<uintptr_t>(memory.data())) % 64;
  context.workspace = workspace;

  const ng_status status = ng_moe(&args, &context);
  EXPECT_TRUE(query == NG_OK || query == status) << "the query refused what the call did not";
  if (status == NG_OK) std::fill_n(workspace, context.workspace_bytes, kPoison);
  EXPECT_EQ(std::count(memory.begin(), memory.end(), kPoison), std::ssize(memory)) << "stray write";
  return status;
}

std::vector<std::string> Layer::plans() const {
  const char* text = "";
  EXPECT_TRUE(succeeded(ng_moe_plans(&args, NG_CPU, &text)));
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::vector<double> Layer::out_row(int64_t token) const {
  std::vector<double> row(shape.hidden);
  for (int64_t col = 0; col < shape.hidden; ++col) row[col] = out.dequantized(0, token, col);
  return row;
}

std::vector<double> Layer::model_row(int64_t token) const {
  std::vector<double> input(shape.hidden);
  for (int64_t col = 0; col < shape.hidden; ++col) input[col] = x.dequantized(0, token, col);
  if (x.format != NG_E4M3) quantize_groups(input, args.token_scale);
  const double limit = args.limit > 0 ? args.limit : INFINITY;
  std::vector<double> result(shape.hidden);
  for (int64_t slot = token * shape.top_k; slot < (token + 1) * shape.top_k; ++slot) {
    const auto expert = static_cast<int64_t>(ids.get(slot));
    if (expert < 0 || expert >= shape.experts) continue;
    std::vector<double> hidden(shape.intermediate);
    for (int64_t i = 0; i < shape.intermediate; ++i) {
      hidden[i] = activate(args.activation, std::min(dot(gate_up, expert, i, input), limit)) *
                  std::clamp(dot(gate_up, expert, shape.intermediate + i, input), -limit, limit);
    }
    quantize_groups(hidden, args.hidden_scale);
    for (int64_t col = 0; col < shape.hidden; ++col)
      result[col] += weights.get(slot) * dot(down, expert, col, hidden);
  }
  return result;
}

}  // namespace ng::test
