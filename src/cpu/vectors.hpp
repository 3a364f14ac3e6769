// Element-wise work on short runs of FP32 values. Every instruction set gives the same bits.
#pragma once

#include <cstdint>
#include <span>

#include "core/arithmetic.hpp"
#include "cpu/numbers.hpp"
#include "narrowgauge.h"

namespace ng::cpu {

// e4m3 is loaded without its scale.
void load_floats(const void* source, ng_format format, std::span<float> values);
// To fp32, bf16 or fp16.
void store_floats(std::span<const float> values, ng_format format, void* target);

void scale_floats(std::span<float> values, float factor);
void add_scaled(std::span<float> sums, const float* terms, float factor);

// gate = act(min(gate, limit)) * clamp(up, -limit, limit). A limit of 0 is none.
void activate_and_multiply(std::span<float> gate, const float* up, ng_activation activation, float limit);

// The largest of `so_far` and the magnitudes; NaN if any is.
float largest_magnitude(std::span<const float> values, float so_far = 0.0F);

// `format` is e4m3 or int4.
constexpr float scale_for(float amax, ng_format format = NG_E4M3) {
  return at_least(amax / (format == NG_INT4 ? kInt4Max : kE4m3Max), kMinScale);
}

// To e4m3, or an even number of values to int4.
void quantize_floats(std::span<const float> values, float scale, ng_format format, uint8_t* codes);

// Replaces each value with what quantising it would keep: its e4m3 code's value times the scale.
void round_to_e4m3(std::span<float> values, float scale);

}  // namespace ng::cpu
