#include "cpu/vectors.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

// The compiler vectorises these loops once for each instruction set, and the loader picks.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define NG_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#else
#define NG_VECTORIZED
#endif

namespace ng::cpu {
namespace {

// e^x within 2 units in the last place, for a sigmoid's denominator: it is infinite from 88.4 and never below
// e^-80. The C library's does not vectorise.
inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in the low bits of a sum
  constexpr float kLn2High = 0.693359375F;
  constexpr float kLn2Low = -2.12194440e-4F;
  x = at_most(at_least(x, -80.0F), 89.0F);
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float twos = shifted - kRounder;
  const float rest = x - twos * kLn2High - twos * kLn2Low;
  float series = 1.0F / 5040;
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * rest + coefficient;
  }
  return series * float_of((bits_of(shifted) + 127) << 23);
}

inline float silu(float x) { return x / (1.0F + exponential(-x)); }

inline float gelu(float x) { return 0.5F * x * std::erfc(x * (-0.5F * std::numbers::sqrt2_v<float>)); }

// (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel for negative y.
inline float gelu_tanh(float x) {
  constexpr auto kTwiceRootTwoOverPi = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return x / (1.0F + exponential(-kTwiceRootTwoOverPi * (x + 0.044715F * x * x * x)));
}

inline float relu2(float x) { return at_least(x, 0.0F) * at_least(x, 0.0F); }

inline float soft_clamp(float x, float bound) { return bound * std::tanh(x / bound); }

// of_gate and of_up make the two factors.
inline void gate_with(std::span<float> gate, const float* up, const Activation& activation, auto of_gate,
                      auto of_up) {
  const float limit = activation.limit;
  const float before = activation.limit_after ? Activation().limit : limit;
  const float after = activation.limit_after ? limit : Activation().limit;
  for (float& value : gate) value = at_most(of_gate(at_most(value, before)), after);
  if (!activation.gated) return;
  for (size_t i = 0; i < gate.size(); ++i) gate[i] *= of_up(at_most(at_least(up[i], -limit), limit));
}

template <float (*Function)(float)>
inline void gate_with(std::span<float> gate, const float* up, const Activation& activation) {
  gate_with(
      gate, up, activation, [](float g) { return Function(g); }, std::identity());
}

}  // namespace

NG_VECTORIZED void load_floats(const void* source, ng_format dtype, std::span<float> values) {
  with_codec(dtype, [=]<class Codec>(Codec) {
    const auto* codes = static_cast<const typename Codec::Code*>(source);
    for (size_t i = 0; i < values.size(); ++i) values[i] = Codec::decode(codes[i]);
  });
}

NG_VECTORIZED void store_floats(std::span<const float> values, ng_format dtype, void* target, float factor) {
  with_codec(dtype, [=]<class Codec>(Codec) {
    auto* codes = static_cast<typename Codec::Code*>(target);
    const auto code = [=](size_t i) { return Codec::encode(values[i] * factor); };
    if constexpr (Codec::kBits == 4) {
      for (size_t i = 0; i < values.size() / 2; ++i) codes[i] = code(2 * i) | (code(2 * i + 1) << 4);
    } else {
      for (size_t i = 0; i < values.size(); ++i) codes[i] = code(i);
    }
  });
}

NG_VECTORIZED void scale_floats(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

NG_VECTORIZED void add_scaled(std::span<float> sums, const float* terms, float factor) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
}

NG_VECTORIZED void activate_and_multiply(std::span<float> gate, const float* up,
                                         const Activation& activation) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return gate_with<silu>(gate, up, activation);
    case ActivationKind::kGelu:
      return gate_with<gelu>(gate, up, activation);
    case ActivationKind::kGeluTanh:
      return gate_with<gelu_tanh>(gate, up, activation);
    case ActivationKind::kRelu2:
      return gate_with<relu2>(gate, up, activation);
    case ActivationKind::kSwigluOai:
      return gate_with(
          gate, up, activation, [=](float g) { return g / (1.0F + exponential(-alpha * g)); },
          [=](float u) { return u + beta; });
    case ActivationKind::kSitu:
      return gate_with(
          gate, up, activation, [=](float g) { return soft_clamp(g, alpha) / (1.0F + exponential(-g)); },
          [=](float u) { return soft_clamp(u, beta); });
  }
}

NG_VECTORIZED float largest_magnitude(std::span<const float> values, float so_far) {
  int32_t largest = magnitude_bits(so_far);
  for (const float value : values) largest = std::max(largest, magnitude_bits(value));
  return float_of(largest);
}

NG_VECTORIZED void round_to_e4m3(std::span<float> values, float scale, float weight) {
  const float inverse = inverse_of(scale);
  const float weighted = scale * weight;
  for (float& value : values) value = from_e4m3(to_e4m3(value * inverse)) * weighted;
}

}  // namespace ng::cpu
