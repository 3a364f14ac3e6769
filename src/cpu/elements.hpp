// Addresses and single elements of a View.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "cpu/numbers.hpp"

namespace ng::cpu {

template <class Element = void>
Element* address_of(const View& view, int64_t group, int64_t row, int64_t col) {
  void* address = static_cast<std::byte*>(view.data) + bytes_of(view.dtype, view.offset(group, row, col));
  return static_cast<Element*>(address);
}

// Which block of the given side holds `index`. A side is a power of two, or the whole axis, whose stride is
// 0; so there is no need for a division, which would slow the GEMM.
constexpr int64_t block_of(int64_t index, int64_t side) {
  return index >> std::countr_zero(static_cast<uint64_t>(side));
}

// The address of the scale that covers an element.
template <class Code>
Code* scale_address(const Scales& scales, int64_t group, int64_t row, int64_t col) {
  return static_cast<Code*>(scales.data) + group * scales.group_stride +
         block_of(row, scales.block_rows) * scales.row_stride +
         block_of(col, scales.block_cols) * scales.col_stride;
}

inline float scale_of(const View& view, int64_t group, int64_t row, int64_t col) {
  return with_codec(view.scales.dtype, [&]<class Codec>(Codec) {
    return Codec::decode(*scale_address<typename Codec::Code>(view.scales, group, row, col));
  });
}

inline void set_scale(const View& view, int64_t group, int64_t row, int64_t col, float scale) {
  with_codec(view.scales.dtype, [&]<class Codec>(Codec) {
    *scale_address<typename Codec::Code>(view.scales, group, row, col) = Codec::encode(scale);
  });
}

inline float float_at(const View& view, int64_t row, int64_t col) {
  return with_codec(view.dtype, [&]<class Codec>(Codec) {
    return Codec::decode(*address_of<typename Codec::Code>(view, 0, row, col));
  });
}

inline int64_t index_at(const View& view, int64_t row, int64_t col) {
  return view.dtype == NG_INT32 ? *address_of<int32_t>(view, 0, row, col)
                                : *address_of<int64_t>(view, 0, row, col);
}

inline constexpr int32_t kNoId = -1;

// `id` through `map`, which may be absent. kNoId unless that names one of `count` experts or buckets.
inline int32_t mapped_id(int64_t id, const View& map, int count) {
  if (map.present()) id = id >= 0 && id < map.cols ? index_at(map, 0, id) : kNoId;
  return id >= 0 && id < count ? static_cast<int32_t>(id) : kNoId;
}

// How many of a group's `rows` are live. Without counts, all are.
inline int64_t live_rows(const View& counts, int64_t group, int64_t rows) {
  return counts.present() ? std::clamp<int64_t>(index_at(counts, 0, group), 0, rows) : rows;
}

}  // namespace ng::cpu
