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

// At most kMaxExperts buckets, kMaxTopK slots and kMaxSortedRows pairs.
struct SortProblem {
  View ids, bucket_map, capacities, rows, counts, offsets, row_tokens, row_buckets;
  int buckets = 0;
  ng_repeats repeats = NG_SEPARATE_ROW;
};

struct ScatterProblem {
  View x, rows, scales, out, out_scales;
};

struct GatherProblem {
  View x, rows, weights, ids, out;
};

}  // namespace ng
