#include "cpu/vectors.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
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

template <float (*Activation)(float)>
inline void gate_with(std::span<float> gate, const float* up, float limit) {
  for (size_t i = 0; i < gate.size(); ++i) {
    gate[i] = Activation(at_most(gate[i], limit)) * at_most(at_least(up[i], -limit), limit);
  }
}

template <auto Convert, class From, class To>
inline void convert_all(const From* source, size_t count, To* target) {
  for (size_t i = 0; i < count; ++i) target[i] = Convert(source[i]);
}

inline float inverse_of(float scale) { return 1.0F / at_least(scale, kMinScale); }

}  // namespace

NG_VECTORIZED void load_floats(const void* source, ng_format format, std::span<float> values) {
  if (format == NG_BFLOAT16) {
    convert_all<from_bfloat16>(static_cast<const uint16_t*>(source), values.size(), values.data());
  } else if (format == NG_FLOAT16) {
    convert_all<from_float16>(static_cast<const uint16_t*>(source), values.size(), values.data());
  } else if (format == NG_E4M3) {
    convert_all<from_e4m3>(static_cast<const uint8_t*>(source), values.size(), values.data());
  } else {
    std::memcpy(values.data(), source, values.size_bytes());
  }
}

NG_VECTORIZED void store_floats(std::span<const float> values, ng_format format, void* target) {
  if (format == NG_BFLOAT16) {
    convert_all<to_bfloat16>(values.data(), values.size(), static_cast<uint16_t*>(target));
  } else if (format == NG_FLOAT16) {
    convert_all<to_float16>(values.data(), values.size(), static_cast<uint16_t*>(target));
  } else {
    std::memcpy(target, values.data(), values.size_bytes());
  }
}

NG_VECTORIZED void scale_floats(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

NG_VECTORIZED void add_scaled(std::span<float> sums, const float* terms, float factor) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
}

NG_VECTORIZED void activate_and_multiply(std::span<float> gate, const float* up, ng_activation activation,
                                         float limit) {
  if (limit == 0.0F) limit = std::numeric_limits<float>::infinity();
  switch (activation) {
    case NG_SILU:
      return gate_with<silu>(gate, up, limit);
    case NG_GELU:
      return gate_with<gelu>(gate, up, limit);
    case NG_GELU_TANH:
      return gate_with<gelu_tanh>(gate, up, limit);
  }
}

NG_VECTORIZED float largest_magnitude(std::span<const float> values, float so_far) {
  int32_t largest = magnitude_bits(so_far);
  for (const float value : values) largest = std::max(largest, magnitude_bits(value));
  return float_of(largest);
}

NG_VECTORIZED void quantize_floats(std::span<const float> values, float scale, ng_format format,
                                   uint8_t* codes) {
  const float inverse = inverse_of(scale);
  if (format == NG_INT4) {
    for (size_t i = 0; i < values.size() / 2; ++i) {
      codes[i] = to_int4(values[2 * i] * inverse) | (to_int4(values[2 * i + 1] * inverse) << 4);
    }
  } else {
    for (size_t i = 0; i < values.size(); ++i) codes[i] = to_e4m3(values[i] * inverse);
  }
}

NG_VECTORIZED void round_to_e4m3(std::span<float> values, float scale) {
  const float inverse = inverse_of(scale);
  for (float& value : values) value = from_e4m3(to_e4m3(value * inverse)) * scale;
}

}  // namespace ng::cpu
