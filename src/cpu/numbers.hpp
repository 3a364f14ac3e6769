// Conversions between FP32 and the narrow dtypes. They hold only selects, so loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "core/formats.hpp"

namespace ng::cpu {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// As integers, magnitudes keep their order and NaN is the largest.
constexpr int32_t magnitude_bits(float value) { return static_cast<int32_t>(bits_of(value) & ~kSignBit); }
constexpr bool is_nan(float value) { return magnitude_bits(value) > static_cast<int32_t>(kInfinityBits); }

// Clamps that keep a NaN.
constexpr float at_most(float value, float bound) { return value > bound ? bound : value; }
constexpr float at_least(float value, float bound) { return value < bound ? bound : value; }

namespace detail {

// The unsigned code of a small float with the given mantissa bits and exponent bias, rounded to nearest even.
// Adding a power of two whose last place is the target's makes the FPU round, subnormals included.
template <uint32_t Mantissa, uint32_t Bias>
constexpr uint32_t encode_magnitude(float magnitude) {
  constexpr uint32_t kLeastExponent = 128 - Bias;
  const uint32_t own_exponent = bits_of(magnitude) >> 23;
  const uint32_t exponent = own_exponent < kLeastExponent ? kLeastExponent : own_exponent;
  const uint32_t rounder = (exponent + 23 - Mantissa) << 23;
  return ((exponent - kLeastExponent) << Mantissa) + (bits_of(magnitude + float_of(rounder)) - rounder);
}

template <uint32_t Mantissa, uint32_t Bias>
constexpr uint32_t decode_magnitude(uint32_t code) {
  constexpr float kSubnormalStep = float_of((128 - Bias - Mantissa) << 23);
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int32_t>(code)) * kSubnormalStep);
  const uint32_t normal = (code << (23 - Mantissa)) + ((127 - Bias) << 23);
  return code < (1U << Mantissa) ? subnormal : normal;
}

}  // namespace detail

constexpr float from_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const uint32_t bits = magnitude == 0x7FU ? kNanBits : detail::decode_magnitude<3, 7>(magnitude);
  return float_of(bits | ((code & 0x80U) << 24));
}

// Saturates, infinities included.
constexpr uint8_t to_e4m3(float value) {
  const uint32_t code = detail::encode_magnitude<3, 7>(at_most(float_of(magnitude_bits(value)), kE4m3Max));
  return static_cast<uint8_t>(is_nan(value) ? 0x7FU : code | ((bits_of(value) & kSignBit) >> 24));
}

inline constexpr float kInt4Max = 7.0F;

// Reads the low nibble.
constexpr float from_int4(uint8_t code) {
  return static_cast<float>(static_cast<int>((code & 0xFU) ^ 8U) - 8);
}

// To nearest even, saturating. There is no code for NaN, which gives 0.
constexpr uint8_t to_int4(float value) {
  constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in the low bits of a sum
  const uint32_t code = bits_of(at_most(at_least(value, -8.0F), kInt4Max) + kRounder) & 0xFU;
  return static_cast<uint8_t>(is_nan(value) ? 0U : code);
}

inline constexpr float kE2m1Max = 6.0F;

// Reads the low nibble.
constexpr float from_e2m1(uint8_t code) {
  return float_of(detail::decode_magnitude<1, 1>(code & 7U) | ((code & 8U) << 28));
}

// To nearest even, saturating. There is no code for NaN, which gives 0.
constexpr uint8_t to_e2m1(float value) {
  const uint32_t code = detail::encode_magnitude<1, 1>(at_most(float_of(magnitude_bits(value)), kE2m1Max));
  return static_cast<uint8_t>(is_nan(value) ? 0U : code | ((bits_of(value) & kSignBit) >> 28));
}

// FP32's own exponent field, but for both ends: 2^-127 is subnormal, and 255 is NaN.
constexpr float from_e8m0(uint8_t code) {
  return float_of((uint32_t{code} << 23) | (code == 0 || code == 0xFF ? 1U << 22 : 0U));
}

// Of a power of two from 2^-127 up, or NaN.
constexpr uint8_t to_e8m0(float value) { return static_cast<uint8_t>(bits_of(value) >> 23); }

constexpr float from_float16(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const uint32_t special = kInfinityBits | (magnitude << 13);
  const uint32_t bits = magnitude >= 0x7C00U ? special : detail::decode_magnitude<10, 15>(magnitude);
  return float_of(bits | ((code & 0x8000U) << 16));
}

constexpr uint16_t to_float16(float value) {
  constexpr float kFirstInfinite = 65536.0F;
  const uint32_t code =
      detail::encode_magnitude<10, 15>(at_most(float_of(magnitude_bits(value)), kFirstInfinite));
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : code | ((bits_of(value) & kSignBit) >> 16));
}

constexpr float from_bfloat16(uint16_t code) { return float_of(static_cast<uint32_t>(code) << 16); }

constexpr uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFFU : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

constexpr float as_is(float value) { return value; }

// The conversions of one dtype. A Code holds one element, or two nibbles, of which decode reads the low one.
template <ng_format Dtype, auto Decode, auto Encode>
struct CodecOf {
  using Code = decltype(Encode(0.0F));
  static constexpr ng_format kDtype = Dtype;
  static constexpr int kBits = info_of(Dtype).bits;
  static constexpr float kLargest =
      Decode(Encode(std::numeric_limits<float>::max()));  // where Encode saturates
  static constexpr float decode(Code code) { return Decode(code); }
  static constexpr Code encode(float value) { return Encode(value); }
};

// use(codec), for any dtype but int8 and those of indices.
template <class Use>
constexpr auto with_codec(ng_format dtype, const Use& use) {
  switch (dtype) {
    case NG_FLOAT32:
      return use(CodecOf<NG_FLOAT32, as_is, as_is>());
    case NG_BFLOAT16:
      return use(CodecOf<NG_BFLOAT16, from_bfloat16, to_bfloat16>());
    case NG_FLOAT16:
      return use(CodecOf<NG_FLOAT16, from_float16, to_float16>());
    case NG_E4M3:
      return use(CodecOf<NG_E4M3, from_e4m3, to_e4m3>());
    case NG_INT4:
      return use(CodecOf<NG_INT4, from_int4, to_int4>());
    case NG_E2M1:
      return use(CodecOf<NG_E2M1, from_e2m1, to_e2m1>());
    case NG_E8M0:
      return use(CodecOf<NG_E8M0, from_e8m0, to_e8m0>());
    case NG_INT8:
    case NG_INT32:
    case NG_INT64:
      break;
  }
  __builtin_unreachable();
}

// For the kernels' tables.
constexpr float decode(Decoder decoder, unsigned code) {
  switch (decoder) {
    case Decoder::kE4m3:
      return from_e4m3(static_cast<uint8_t>(code));
    case Decoder::kInt4:
      return from_int4(static_cast<uint8_t>(code));
    case Decoder::kE2m1:
      return from_e2m1(static_cast<uint8_t>(code));
    case Decoder::kInt8:
      return static_cast<int8_t>(code);
  }
  __builtin_unreachable();
}

}  // namespace ng::cpu
