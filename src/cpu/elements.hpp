// Addresses and single elements of a View.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "cpu/numbers.hpp"

namespace ng::cpu {

template <class Element = void>
Element* address_of(const View& view, int64_t group, int64_t row, int64_t col) {
  void* address =
      static_cast<std::byte*>(view.data) + view.offset(group, row, col) * element_bytes(view.format);
  return static_cast<Element*>(address);
}

// The scale that covers an element. A block's side is 1, 128 or the whole axis, whose stride is 0; so there
// is no need for a division by a variable, which would slow the product.
inline float& scale_of(const View& view, int64_t group, int64_t row, int64_t col) {
  const Scales& scales = view.scales;
  const int64_t block_row = scales.block_rows == 1 ? row : row / kScaleBlock;
  const int64_t block_col = scales.block_cols == 1 ? col : col / kScaleBlock;
  return scales
      .data[group * scales.group_stride + block_row * scales.row_stride + block_col * scales.col_stride];
}

inline float float_at(const View& view, int64_t row, int64_t col) {
  if (view.format == NG_FLOAT32) return *address_of<float>(view, 0, row, col);
  const uint16_t code = *address_of<uint16_t>(view, 0, row, col);
  return view.format == NG_BFLOAT16 ? from_bfloat16(code) : from_float16(code);
}

inline int64_t index_at(const View& view, int64_t row, int64_t col) {
  return view.format == NG_INT32 ? *address_of<int32_t>(view, 0, row, col)
                                 : *address_of<int64_t>(view, 0, row, col);
}

}  // namespace ng::cpu
