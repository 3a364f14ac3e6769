#include "layer.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "model.hpp"

namespace ng::test {
namespace {

// These take tensors that were made as a HostTensor, or null.
double bias_at(const ng_tensor* bias, int64_t expert, int64_t row) {
  if (bias == nullptr) return 0;
  return static_cast<const HostTensor*>(bias)->get(expert * bias->strides[0] + row * bias->strides[1]);
}

const float* static_scale_of(const float* one, const ng_tensor* each, int64_t expert) {
  return each == nullptr ? one : static_cast<const float*>(each->data) + expert * each->strides[0];
}

std::vector<double> weighted_input(const Layer& layer, int64_t token, int64_t expert, double weight) {
  const float* scale = static_scale_of(layer.args.token_scale, layer.extras.token_scales, expert);
  std::vector<double> input =
      scale == nullptr ? quantized_input(layer.x, 0, token, layer.gate_up, nullptr) : layer.x.row(0, token);
  for (double& value : input) value *= weight;
  if (scale != nullptr) quantize_groups(input, input.size(), scale);
  return input;
}

}  // namespace

Layer::Layer(const LayerShape& sizes)
    : shape(sizes),
      x(sizes.format, {sizes.tokens, sizes.hidden}),
      gate_up(sizes.gate_up, {sizes.experts, (sizes.ungated ? 1 : 2) * sizes.intermediate, sizes.hidden}),
      down(sizes.down, {sizes.experts, sizes.hidden, sizes.intermediate}),
      weights(NG_FLOAT32, {sizes.tokens, sizes.top_k}),
      ids(NG_INT32, {sizes.tokens, sizes.top_k}),
      out(sizes.format, {sizes.tokens, sizes.hidden}),
      extras{.size = sizeof(ng_expert_extras), .ungated = sizes.ungated ? 1 : 0},
      args{.size = sizeof(ng_moe_args),
           .x = &x,
           .gate_up = &gate_up,
           .down = &down,
           .weights = &weights,
           .ids = &ids,
           .out = &out,
           .options = &options,
           .extras = &extras} {
  x.fill(1);
  gate_up.fill(1);
  down.fill(1);
  std::fill(gate_up.scales.begin(), gate_up.scales.end(), 0.125F);
  for (int64_t index = 0; index < std::ssize(down.scales); ++index) {
    const int64_t expert = index / down.scale_strides[0];
    down.scales[index] = static_cast<float>(expert + 1) / 32768;
  }
  gate_up.store_scales();
  down.store_scales();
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
  for (HostTensor* matrix : {&gate_up, &down}) matrix->randomize(random, 1 / std::sqrt(matrix->shape[2]));
  weights.fill_with([&] { return factor(random); });
  ids.fill_with([&] { return expert(random); });
}

std::vector<double> Layer::model_row(int64_t token) const {
  std::vector<double> result(shape.hidden);
  for (int64_t slot = token * shape.top_k; slot < (token + 1) * shape.top_k; ++slot) {
    const auto expert = static_cast<int64_t>(ids.get(slot));
    if (expert < 0 || expert >= shape.experts) continue;
    const bool on_input = extras.weight_on_input != 0;
    const std::vector<double> input = weighted_input(*this, token, expert, on_input ? weights.get(slot) : 1);
    const auto row = [&](int64_t n) {
      return dot(gate_up, expert, n, input) + bias_at(extras.gate_up_bias, expert, n);
    };
    std::vector<double> hidden(shape.intermediate);
    for (int64_t i = 0; i < shape.intermediate; ++i) {
      const double gate = row(extras.interleaved != 0 ? 2 * i : i);
      const double up = shape.ungated ? 0 : row(extras.interleaved != 0 ? 2 * i + 1 : shape.intermediate + i);
      hidden[i] = gated(args.activation, args.limit, gate, up, extras);
    }
    quantize_groups(hidden, 128, static_scale_of(args.hidden_scale, extras.hidden_scales, expert));
    for (int64_t col = 0; col < shape.hidden; ++col) {
      result[col] += (on_input ? 1 : weights.get(slot)) *
                     (dot(down, expert, col, hidden) + bias_at(extras.down_bias, expert, col));
    }
  }
  return result;
}

MaskedLayer::MaskedLayer(const LayerShape& sizes)
    : flat({sizes.experts * sizes.tokens, 1, sizes.experts, sizes.hidden, sizes.intermediate, sizes.format,
            sizes.gate_up, sizes.down, sizes.ungated}),
      x(sizes.format, {sizes.experts, sizes.tokens, sizes.hidden}),
      counts(NG_INT32, {sizes.experts}),
      out(sizes.format, {sizes.experts, sizes.tokens, sizes.hidden}),
      args{.size = sizeof(ng_masked_moe_args),
           .x = &x,
           .gate_up = &flat.gate_up,
           .down = &flat.down,
           .counts = &counts,
           .out = &out,
           .options = &flat.options,
           .extras = &flat.extras} {
  x.fill(1);
  counts.fill(static_cast<double>(sizes.tokens));
  out.fill(NAN);
  route_flat();
}

void MaskedLayer::randomize(unsigned seed) {
  flat.randomize(seed);
  std::ranges::copy(flat.x.bytes, x.bytes.begin());
  route_flat();
}

void MaskedLayer::route_flat() {
  flat.weights.fill(1);
  for (int64_t row = 0; row < flat.shape.tokens; ++row)
    flat.ids.set(row, static_cast<double>(row / x.shape[1]));
}

}  // namespace ng::test
