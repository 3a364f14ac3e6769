// Where a gated layer's activations go between its two products.
#pragma once

#include <limits>

#include "cuda/parts/scale_table.hpp"

namespace ng::gpu {

// e4m3 rows in the workspace, padded with zeros to whole groups, and a scale for each group.
struct GroupRows {
  uint8_t* data;
  int row_bytes;
  ScaleTable scales;

  [[nodiscard]] NG_HOST_DEVICE float& scale(int row, int group) const {
    return scales.data[row * scales.row_stride + group];
  }
};

struct Gating {
  int channels;               // I
  const float* static_scale;  // of the activations, or null
  ng_activation activation;
  float limit;  // infinite where there is none
};

inline Gating gating_of(const Experts& experts) {
  return {experts.intermediate(), experts.hidden_scale, experts.activation,
          experts.limit > 0 ? experts.limit : std::numeric_limits<float>::infinity()};
}

inline GroupRows group_rows(const View& view) {
  return {static_cast<uint8_t*>(view.data), static_cast<int>(view.row_stride), ScaleTable(view)};
}

}  // namespace ng::gpu
