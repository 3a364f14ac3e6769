// What the lean kernel is told.
#pragma once

#include "cuda/parts/scale_table.hpp"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/cta.cuh"
#include "plan/sm90_lean_plan.hpp"

namespace ng::sm90::lean {

using gpu::kLanes;

// Scales or zero points, contiguous in each weight row.
struct RowTable {
  const uint8_t* data;  // null if there are none
  int64_t pitch;
  int row_shift, bytes;

  __device__ __forceinline__ const uint8_t* row(int n) const { return data + (n >> row_shift) * pitch; }
};

// Roughly in order of use, since each line of parameters is a cache miss.
struct Params {
  const uint8_t *weights, *tokens;
  int64_t weight_pitch, token_pitch;
  int m, n, k;
  int strips, stages, prefetch_bytes;
  Divisor k_tiles, split_k;
  ng_format token_dtype, scale_dtype;
  int scale_step;  // bytes from a row's scale to its next, or 0
  bool per_row;    // how tokens are quantised, unless statically
  const float* static_scale;
  LeanLayout layout;
  RowTable scales, zeros;
  gpu::ScaleTable token_scales, global_scales;
  View out, bias, add;
};

using gpu::own_lane;

}  // namespace ng::sm90::lean
