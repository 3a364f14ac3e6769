// What an argument may hold: plain dtypes, and rows of the table of formats.
#pragma once

#include <optional>
#include <span>

#include "core/formats.hpp"

namespace ng::api {

// How the C ABI declares a decoder's elements, if it can.
constexpr std::optional<ng_format> dtype_of(Decoder decoder) {
  switch (decoder) {
    case Decoder::kE4m3:
      return NG_E4M3;
    case Decoder::kInt4:
      return NG_INT4;
    case Decoder::kE2m1:
      break;
  }
  return std::nullopt;
}

struct Kind {
  SetOf<ng_format> dtypes;                // without scales
  std::span<const FormatInfo> formats{};  // with scales; only those that are built count
};

// FP8 that no GEMM reads may also have a scale for each column.
inline constexpr auto kQuantizerFormats = [] {
  auto formats = kFormats;
  static_assert(kFormats[0].format == WeightFormat::kFp8);
  formats[0].block_k = formats[0].block_n;
  return formats;
}();

constexpr Kind only(ng_format dtype) { return {SetOf<ng_format>(dtype)}; }

inline constexpr Kind kFloats{SetOf<ng_format>(NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16)};
inline constexpr Kind kIndices{SetOf<ng_format>(NG_INT32, NG_INT64)};
inline constexpr Kind kActivations{SetOf<ng_format>(NG_BFLOAT16, NG_FLOAT16), std::span(kFormats).first(1)};
inline constexpr Kind kWeights{SetOf<ng_format>(), kFormats};

}  // namespace ng::api
