// Element-wise work on short runs of FP32 values. Every instruction set gives the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "core/problem.hpp"
#include "cpu/numbers.hpp"

namespace ng::cpu {

// Of whole bytes, and without their scale.
void load_floats(const void* source, ng_format dtype, std::span<float> values);
// Stores values x factor: an even number of them, where they become nibbles.
void store_floats(std::span<const float> values, ng_format dtype, void* target, float factor = 1.0F);

void scale_floats(std::span<float> values, float factor);
void add_scaled(std::span<float> sums, const float* terms, float factor);

// Replaces the gate with the result. An ungated activation does not read `up`.
void activate_and_multiply(std::span<float> gate, const float* up, const Activation& activation);

// The largest of `so_far` and the magnitudes; NaN if any is.
float largest_magnitude(std::span<const float> values, float so_far = 0.0F);

constexpr float scale_for(float amax, ng_format dtype) {
  return at_least(amax / with_codec(dtype, []<class Codec>(Codec) { return Codec::kLargest; }), kMinScale);
}

// The least power of two from 2^-127 up with amax <= 6 s; NaN unless amax is finite.
constexpr float mxfp4_scale_for(float amax) {
  const uint32_t bits = magnitude_bits(amax);
  // 6 is 1.5 x 2^2, and a mantissa above 1.5 carries into the exponent.
  const uint32_t exponent = (bits + 0x3FFFFFU) >> 23;
  return from_e8m0(bits >= kInfinityBits ? 0xFFU : std::max(exponent, 2U) - 2);
}

// A static scale may be negative, zero or NaN.
inline float inverse_of(float scale) {
  return std::copysign(1.0F / at_least(std::abs(scale), kMinScale), scale);
}

// Replaces each value with what quantising it would keep: its e4m3 code's value times the scale. The
// weight multiplies that scale, and changes no code.
void round_to_e4m3(std::span<float> values, float scale, float weight = 1.0F);

}  // namespace ng::cpu
