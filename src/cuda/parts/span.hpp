// Weights to ask of L2 ahead of their use.
#pragma once

#include <algorithm>

#include "core/problem.hpp"

namespace ng::gpu {

struct Span {
  const uint8_t* data = nullptr;
  int bytes = 0;
};

// Up to `most`, or none of weights that have gaps.
inline Span first_bytes_of(const View& weights, int most) {
  const int64_t group = weights.rows * weights.cols;
  if (weights.row_stride != weights.cols || (weights.groups > 1 && weights.group_stride != group)) return {};
  return {static_cast<const uint8_t*>(weights.data),
          static_cast<int>(std::min<int64_t>(bytes_of(weights.dtype, weights.groups * group), most))};
}

}  // namespace ng::gpu
