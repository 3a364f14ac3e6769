// Every code of every narrow format, and every boundary between two codes, against the formats' definitions.
#include "cpu/numbers.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

struct Format {
  int mantissa_bits;
  int bias;
  unsigned sign;
  unsigned largest;  // finite code

  [[nodiscard]] double value(unsigned code) const {
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }
};

constexpr Format kE4m3{3, 7, 0x80, 0x7E};
constexpr Format kFloat16{10, 15, 0x8000, 0x7BFF};
constexpr Format kBfloat16{7, 127, 0x8000, 0x7F7F};

// `overflow` is the code of values beyond the largest finite one.
template <class Code>
void check_format(const Format& format, float (*decode)(Code), Code (*encode)(float), unsigned overflow) {
  for (const unsigned sign : {0U, format.sign}) {
    const float direction = sign == 0 ? 1.0F : -1.0F;
    for (unsigned code = 0; code <= format.largest; ++code) {
      const float value = direction * static_cast<float>(format.value(code));
      const float middle = direction * static_cast<float>((format.value(code) + format.value(code + 1)) / 2);
      const unsigned next = code == format.largest ? overflow : code + 1;
      ASSERT_EQ(bits_of(decode(sign | code)), bits_of(value)) << code;
      ASSERT_EQ(encode(value), sign | code);
      ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), sign | code);
      ASSERT_EQ(encode(middle), sign | (code % 2 == 0 ? code : next));
      ASSERT_EQ(encode(std::nextafter(middle, direction * INFINITY)), sign | next);
    }
    EXPECT_EQ(encode(direction * 0x1p-149F), sign);
    EXPECT_EQ(encode(direction * 0x1.fffffep127F), sign | overflow);
    EXPECT_EQ(encode(direction * INFINITY), sign | overflow);
    if (overflow > format.largest) {
      EXPECT_EQ(decode(sign | overflow), direction * INFINITY);
    }
    for (unsigned code = overflow + 1; code < format.sign; ++code)
      ASSERT_TRUE(std::isnan(decode(sign | code)));
  }
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(decode(encode(float_of(nan))))) << nan;
  }
}

TEST(Numbers, E4m3RoundsToNearestEvenAndSaturates) { check_format(kE4m3, from_e4m3, to_e4m3, 0x7E); }
TEST(Numbers, Float16RoundsToNearestEven) { check_format(kFloat16, from_float16, to_float16, 0x7C00); }
TEST(Numbers, Bfloat16RoundsToNearestEven) { check_format(kBfloat16, from_bfloat16, to_bfloat16, 0x7F80); }

TEST(Numbers, Int4RoundsToNearestEvenAndSaturates) {
  for (int quarters = -40; quarters <= 40; ++quarters) {
    const float value = static_cast<float>(quarters) / 4;
    EXPECT_EQ(from_int4(to_int4(value)), std::clamp(std::nearbyint(value), -8.0F, 7.0F)) << value;
  }
  EXPECT_EQ(to_int4(INFINITY), 7);
  EXPECT_EQ(to_int4(-INFINITY), 8);
  EXPECT_EQ(to_int4(float_of(0x7FFFFFFFU)), 0);
}

TEST(Numbers, VectorLoopsAgreeWithTheScalarConversions) {
  std::vector<uint16_t> codes(65536);
  std::iota(codes.begin(), codes.end(), 0);
  std::vector<float> values(codes.size());
  std::vector<uint16_t> halves(codes.size());
  std::vector<uint8_t> bytes(codes.size());
  for (const ng_format format : {NG_BFLOAT16, NG_FLOAT16}) {
    const bool brain = format == NG_BFLOAT16;
    load_floats(codes.data(), format, values);
    store_floats(values, brain ? NG_FLOAT16 : NG_BFLOAT16, halves.data());
    store_floats(values, NG_E4M3, bytes.data());
    for (const uint16_t code : codes) {
      const float value = brain ? from_bfloat16(code) : from_float16(code);
      ASSERT_EQ(bits_of(values[code]), bits_of(value));
      ASSERT_EQ(halves[code], brain ? to_float16(value) : to_bfloat16(value));
      ASSERT_EQ(bytes[code], to_e4m3(value));
    }
  }
}

TEST(Numbers, ActivationsAreAccurateOverTheirWholeRange) {
  std::vector<float> inputs{-1e30F, -200.0F, 200.0F, 1e30F};
  for (int step = -9000; step <= 9000; ++step) inputs.push_back(static_cast<float>(step) / 100);
  const std::vector<float> ones(inputs.size(), 1.0F);
  for (const ng_activation activation : {NG_SILU, NG_GELU, NG_GELU_TANH}) {
    std::vector<float> results = inputs;
    activate_and_multiply(results, ones.data(), {static_cast<ActivationKind>(activation)});
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double x = inputs[i];
      const double cubic = 2 * std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
      const double exact = activation == NG_GELU ? x / 2 * std::erfc(-x / std::sqrt(2.0))
                                                 : x / (1 + std::exp(activation == NG_SILU ? -x : -cubic));
      // GELU's tails magnify the rounding of their argument.
      const double tolerance = activation == NG_SILU || x > -1 ? 4e-7 : 3e-5;
      ASSERT_NEAR(results[i], exact, tolerance * std::abs(exact) + 1e-35) << activation << " at " << x;
    }
  }
}

}  // namespace
}  // namespace ng::cpu
