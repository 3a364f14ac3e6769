// The row operations as the back ends see them; narrowgauge.h says what they compute. Any strides.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace ng {

// Rows are numbered in 32 bits, so capacities end here.
inline constexpr int64_t kMaxSortedRows = INT32_MAX;

NG_HOST_DEVICE constexpr int64_t clamp_rows(int64_t rows) {
  return std::clamp(rows, int64_t{0}, int64_t{kMaxSortedRows});
}

// On a GPU. A sort's workspace is at most a count of each bucket from each of them.
inline constexpr int kMaxSortCtas = 64;

// A table with a row (count, n, k) for each bucket.
struct GemmSizes {
  static constexpr int kAxes = 3;
  View table;
  int n = 0, k = 0;

  [[nodiscard]] NG_HOST_DEVICE int64_t along(int axis, int64_t count) const {
    if (axis == 0) return count;
    return axis == 1 ? n : k;
  }
};

// At most kMaxExperts buckets, kMaxTopK slots and kMaxSortedRows pairs.
struct SortProblem {
  View ids, bucket_map, capacities, rows, counts, offsets, row_tokens, row_buckets;
  int buckets = 0;
  ng_repeats repeats = NG_SEPARATE_ROW;
  GemmSizes gate_up, down;
};

struct ScatterProblem {
  View x, rows, scales, out, out_scales;
};

struct GatherProblem {
  View x, rows, weights, ids{}, out;
};

}  // namespace ng
