// The types of elements, and the table of weight formats. docs/formats.md says how to add a format.
#pragma once

#include <array>
#include <cstddef>

#include "core/arithmetic.hpp"
#include "narrowgauge.h"

namespace ng {

inline constexpr int kScaleBlock = 128;  // the side of an FP8 scale block, and of a group of activations
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kMinScale = 0x1p-126F;

// ---- Elements. The C ABI calls their type a format; here it is a dtype.

struct DtypeInfo {
  const char* name;
  int bits;
};

inline constexpr int kLastDtype = NG_INT8;  // they count from 1, with no gaps

// No bits for a number that names no dtype.
constexpr DtypeInfo info_of(ng_format dtype) {
  switch (dtype) {
    case NG_FLOAT32:
      return {"float32", 32};
    case NG_BFLOAT16:
      return {"bfloat16", 16};
    case NG_FLOAT16:
      return {"float16", 16};
    case NG_E4M3:
      return {"e4m3", 8};
    case NG_INT32:
      return {"int32", 32};
    case NG_INT64:
      return {"int64", 64};
    case NG_INT4:
      return {"int4", 4};
    case NG_E2M1:
      return {"e2m1", 4};
    case NG_E8M0:
      return {"e8m0", 8};
    case NG_INT8:
      return {"int8", 8};
  }
  return {"", 0};
}

// Of elements that fill whole bytes.
constexpr int64_t bytes_of(ng_format dtype, int64_t elements) {
  const int bits = info_of(dtype).bits;
  return bits < 8 ? elements / (8 / bits) : elements * (bits / 8);
}

// ---- Weight formats

template <class Enum>
class SetOf {
 public:
  template <class... Members>
  constexpr explicit SetOf(Members... members) : bits_((0U | ... | bit(members))) {}
  [[nodiscard]] constexpr bool has(Enum member) const { return (bits_ & bit(member)) != 0; }

 private:
  static constexpr unsigned bit(Enum member) { return 1U << static_cast<unsigned>(member); }
  unsigned bits_;
};

enum class WeightFormat { kFp8, kInt4G128, kInt4G64, kInt4G32, kMxfp8, kMxfp4, kNvfp4, kInt8 };

enum class Decoder { kE4m3, kInt4, kE2m1, kInt8 };  // what a weight's bits mean

// Of the tensor cores' operands, and so of the activations.
enum class MmaType { kE4m3, kBfloat16, kFloat16 };

// value = (decode(bits) - zero point) x scale x global scale
struct FormatInfo {
  WeightFormat format;
  const char* name;
  Decoder decoder;
  int bits;
  // What one scale may cover along N and along K, the finest first. Unused places are 0.
  std::array<int, 3> block_n, block_k;
  SetOf<ng_format> scale_dtypes;
  SetOf<MmaType> mma_types;
  bool zero_point, global_scale;  // may have one, beside 16-bit activations
};

inline constexpr auto kFormats = [] {
  using enum WeightFormat;
  constexpr int kAll = NG_WHOLE_AXIS;
  constexpr SetOf<ng_format> kFloats(NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16), kE8m0(NG_E8M0), kE4m3(NG_E4M3);
  constexpr SetOf<ng_format> kFloatsOrE8m0(NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16, NG_E8M0);
  constexpr SetOf<MmaType> kAny(MmaType::kE4m3, MmaType::kBfloat16, MmaType::kFloat16);
  constexpr SetOf<MmaType> k16Bit(MmaType::kBfloat16, MmaType::kFloat16);  // an e4m3 MMA is 32 deep
  // clang-format off
  return std::to_array<FormatInfo>({
      // format   name         decoder      bits  block_n         block_k      scales         MMA     zero   global
      {kFp8,      "FP8",       Decoder::kE4m3, 8, {1, 128, kAll}, {128, kAll}, kFloatsOrE8m0, kAny,   false, false},
      {kInt4G128, "int4 g128", Decoder::kInt4, 4, {1},            {128},       kFloats,       kAny,   true,  false},
      {kInt4G64,  "int4 g64",  Decoder::kInt4, 4, {1},            {64},        kFloats,       kAny,   true,  false},
      {kInt4G32,  "int4 g32",  Decoder::kInt4, 4, {1},            {32},        kFloats,       kAny,   true,  false},
      {kMxfp8,    "MXFP8",     Decoder::kE4m3, 8, {1, 32},        {32},        kE8m0,         kAny,   false, false},
      {kMxfp4,    "MXFP4",     Decoder::kE2m1, 4, {1},            {32},        kE8m0,         kAny,   false, false},
      {kNvfp4,    "NVFP4",     Decoder::kE2m1, 4, {1},            {16},        kE4m3,         k16Bit, false, true},
      {kInt8,     "int8",      Decoder::kInt8, 8, {1},            {128, kAll}, kFloats,       k16Bit, false, false},
  });
  // clang-format on
}();

constexpr FormatInfo info_of(WeightFormat format) { return kFormats[static_cast<size_t>(format)]; }

// The fewest weights along K that share a scale.
constexpr int group_k_of(WeightFormat format) { return info_of(format).block_k[0]; }

// Whether every layout of the format has a scale for each group of K. Kernels then give each row its own, and
// treat a tensor of one row, or of one group, like any other.
constexpr bool is_group_scaled(WeightFormat format) { return info_of(format).block_k[1] == 0; }

static_assert([] {
  for (size_t row = 0; row < kFormats.size(); ++row) {
    if (kFormats[row].format != static_cast<WeightFormat>(row)) return false;
  }
  return true;
}());

}  // namespace ng
