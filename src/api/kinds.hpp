// What an argument may hold: plain dtypes, and rows of the table of formats.
#pragma once

#include <span>

#include "core/formats.hpp"

namespace ng::api {

// How the C ABI declares a decoder's elements.
constexpr ng_format dtype_of(Decoder decoder) {
  switch (decoder) {
    case Decoder::kE4m3:
      return NG_E4M3;
    case Decoder::kInt4:
      return NG_INT4;
    case Decoder::kInt8:
      return NG_INT8;
    case Decoder::kE2m1:
      break;
  }
  return NG_E2M1;
}

struct Kind {
  SetOf<ng_format> dtypes;                // without scales
  std::span<const FormatInfo> formats{};  // with scales
};

// Only scales that a checkpoint brings may be narrower floats.
constexpr FormatInfo with_float32_scales(WeightFormat format) {
  FormatInfo info = info_of(format);
  info.scale_dtypes = SetOf<ng_format>(NG_FLOAT32);
  info.zero_point = false;
  return info;
}

inline constexpr std::array kActivationFormats{with_float32_scales(WeightFormat::kFp8)};

// What ng_quantize makes. FP8 that no GEMM reads may also have a scale for each column.
inline constexpr auto kQuantizerFormats = [] {
  using enum WeightFormat;
  std::array formats{with_float32_scales(kFp8), with_float32_scales(kInt4G128), with_float32_scales(kInt4G64),
                     with_float32_scales(kInt4G32), info_of(kMxfp4)};
  formats[0].block_k = formats[0].block_n;
  return formats;
}();

constexpr Kind only(ng_format dtype) { return {SetOf<ng_format>(dtype)}; }

inline constexpr Kind kFloats{SetOf<ng_format>(NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16)};
inline constexpr Kind kHalves{SetOf<ng_format>(NG_BFLOAT16, NG_FLOAT16)};
inline constexpr Kind kIndices{SetOf<ng_format>(NG_INT32, NG_INT64)};
inline constexpr Kind kActivations{SetOf<ng_format>(NG_BFLOAT16, NG_FLOAT16), kActivationFormats};
inline constexpr Kind kWeights{SetOf<ng_format>(), kFormats};

}  // namespace ng::api
