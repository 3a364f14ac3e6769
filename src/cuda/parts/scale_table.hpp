// An operand's scales, in the form that a kernel indexes without dividing.
#pragma once

#include <bit>
#include <cstdlib>

#include "core/problem.hpp"

namespace ng::gpu {

struct ScaleTable {
  void* data = nullptr;
  ng_format dtype = NG_FLOAT32;
  int shift = 2;  // log2 of a scale's bytes
  int64_t group_stride = 0, row_stride = 0;
  int64_t k_stride = 0;  // from one scale along K to the next
  int row_shift = 0;
  // Whether a row's scales are contiguous, and rows so near that their distance in bytes has room in 32 bits.
  bool has_plain_rows = false;
  int row_bytes = 0;
  int vector = 1;  // FP32 neighbours along K that can be loaded at once: 1, 2 or 4

  ScaleTable() = default;
  explicit ScaleTable(const View& view)
      : data(view.scales.data),
        dtype(view.scales.dtype),
        shift(std::countr_zero(static_cast<unsigned>(bytes_of(dtype, 1)))),
        group_stride(view.scales.group_stride),
        row_stride(view.scales.block_rows == 1 || view.scales.block_rows < view.rows ? view.scales.row_stride
                                                                                     : 0),
        k_stride(view.scales.block_cols < view.cols ? view.scales.col_stride : 0),
        row_shift(view.scales.block_rows == 1    ? 0
                  : view.scales.block_rows == 32 ? 5
                                                 : 7),
        has_plain_rows((k_stride == 1 || !scales_vary_along_k(view)) && std::abs(row_stride) < 1 << 22),
        row_bytes(static_cast<int>(row_stride << shift)) {
    // A lone row has no stride to show that its last vector lies within it.
    const int64_t strides = row_stride | group_stride;
    const uint64_t offsets = (strides != 0 ? strides : ceil_div(view.cols, view.scales.block_cols)) |
                             reinterpret_cast<uintptr_t>(data) / sizeof(float);
    if (k_stride == 1) vector = offsets % 4 == 0 ? 4 : offsets % 2 == 0 ? 2 : 1;
  }

  [[nodiscard]] NG_HOST_DEVICE int64_t offset(int group, int row, int k = 0) const {
    return group * group_stride + k * k_stride + (row >> row_shift) * row_stride;
  }
  [[nodiscard]] NG_HOST_DEVICE const uint8_t* address(int group, int row, int k = 0) const {
    return static_cast<const uint8_t*>(data) + (offset(group, row, k) << shift);
  }
  // Where the dtype is FP32, as that of activations' scales always is.
  [[nodiscard]] NG_HOST_DEVICE const float* at(int group, int row, int k = 0) const {
    return static_cast<const float*>(data) + offset(group, row, k);
  }
};

// Of weights' zero points or global scales. Without them it has no data.
inline ScaleTable table_of(View weights, const std::optional<Scales>& scales) {
  if (!scales) return {};
  weights.scales = *scales;
  return ScaleTable(weights);
}

}  // namespace ng::gpu
