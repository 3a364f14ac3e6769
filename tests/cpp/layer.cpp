#include "layer.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "model.hpp"

namespace ng::test {

Layer::Layer(const LayerShape& sizes)
    : shape(sizes),
      x(sizes.format, {sizes.tokens, sizes.hidden}),
      gate_up(sizes.gate_up, {sizes.experts, 2 * sizes.intermediate, sizes.hidden}),
      down(sizes.down, {sizes.experts, sizes.hidden, sizes.intermediate}),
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
  for (HostTensor* matrix : {&gate_up, &down}) matrix->randomize(random, 1 / std::sqrt(matrix->shape[2]));
  weights.fill_with([&] { return factor(random); });
  ids.fill_with([&] { return expert(random); });
}

std::vector<double> Layer::model_row(int64_t token) const {
  const std::vector<double> input = quantized_input(x, 0, token, gate_up, args.token_scale);
  std::vector<double> result(shape.hidden);
  for (int64_t slot = token * shape.top_k; slot < (token + 1) * shape.top_k; ++slot) {
    const auto expert = static_cast<int64_t>(ids.get(slot));
    if (expert < 0 || expert >= shape.experts) continue;
    std::vector<double> hidden(shape.intermediate);
    for (int64_t i = 0; i < shape.intermediate; ++i) {
      hidden[i] = gated(args.activation, args.limit, dot(gate_up, expert, i, input),
                        dot(gate_up, expert, shape.intermediate + i, input));
    }
    quantize_groups(hidden, 128, args.hidden_scale);
    for (int64_t col = 0; col < shape.hidden; ++col)
      result[col] += weights.get(slot) * dot(down, expert, col, hidden);
  }
  return result;
}

MaskedLayer::MaskedLayer(const LayerShape& sizes)
    : flat({sizes.experts * sizes.tokens, 1, sizes.experts, sizes.hidden, sizes.intermediate, sizes.format,
            sizes.gate_up, sizes.down}),
      x(sizes.format, {sizes.experts, sizes.tokens, sizes.hidden}),
      counts(NG_INT32, {sizes.experts}),
      out(sizes.format, {sizes.experts, sizes.tokens, sizes.hidden}),
      args{.size = sizeof(ng_masked_moe_args),
           .x = &x,
           .gate_up = &flat.gate_up,
           .down = &flat.down,
           .counts = &counts,
           .out = &out,
           .options = &flat.options} {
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
