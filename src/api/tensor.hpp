// Checks one ng_tensor and turns it into a View.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/problem.hpp"

namespace ng::api {

using Formats = uint32_t;  // a set of ng_format

constexpr Formats only(ng_format format) { return 1U << static_cast<unsigned>(format); }

inline constexpr Formats kHalfFormats = only(NG_BFLOAT16) | only(NG_FLOAT16);
inline constexpr Formats kFloatFormats = only(NG_FLOAT32) | kHalfFormats;
inline constexpr Formats kScaledFormats = only(NG_E4M3) | only(NG_INT4);
inline constexpr Formats kIndexFormats = only(NG_INT32) | only(NG_INT64);

// A view with the name that error messages give it. The default is an absent optional tensor.
struct Tensor : View {
  const char* name = "";
  int rank = 0;

  [[nodiscard]] bool empty() const { return groups == 0 || rows == 0 || cols == 0; }
  [[nodiscard]] bool has_scales() const { return (only(format) & kScaledFormats) != 0; }
};

// An int4 tensor must have aligned rows (see below), so it is made of whole bytes.
Tensor read_tensor(const ng_tensor* tensor, const char* name, Formats formats, int min_rank, int max_rank);

inline Tensor read_tensor(const ng_tensor* tensor, const char* name, Formats formats, int rank) {
  return read_tensor(tensor, name, formats, rank, rank);
}

// `shape` has the tensor's rank; `meaning` spells it in letters, as in "[T, H]".
void require_shape(const Tensor& tensor, std::initializer_list<int64_t> shape, const char* meaning);

// The shape of `model`, which has rank 2 or 3, but with `cols` columns.
void require_rows_of(const Tensor& tensor, const Tensor& model, int64_t cols, const char* meaning);

void require_contiguous_rows(const Tensor& tensor);

// Contiguous rows that start on 16-byte boundaries, with no negative stride.
void require_aligned_rows(const Tensor& tensor);

// Queries skip this check: they read no data.
void require_data(const Tensor& tensor);

const char* name_of(ng_format format);

}  // namespace ng::api
