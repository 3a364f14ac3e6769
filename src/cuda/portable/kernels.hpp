// The portable product kernels, and what they are told.
#pragma once

#include "cuda/parts/hidden_output.hpp"
#include "plan/gemm_schedule.hpp"
#include "plan/portable_layout.hpp"

namespace ng::portable {

struct Operand {
  const uint8_t* data;
  int64_t group_bytes, row_bytes;
  gpu::ScaleTable scales;

  [[nodiscard]] NG_HOST_DEVICE const uint8_t* at(uint32_t group) const { return data + group * group_bytes; }
};

struct Params {
  GemmSchedule schedule;
  Layout layout;
  Grouping grouping;
  View groups;

  Operand tokens, weights;
  int weight_rows;  // in a group
  int k;
  // If present, row r of the product is the token first_token + row_tokens[r].
  const int* row_tokens;
  int first_token;

  // A gated product's weights are gate and up, and its result goes to `hidden` instead of `out`.
  bool gated;
  gpu::Gating gating;
  gpu::GroupRows hidden;
  View bias, out;
  bool out_is_aligned;  // its rows start and end on 16-byte boundaries

  float* parts;  // of a split, or null
  int64_t part_stride, part_row_stride;
};

using Kernel = void (*)(Params);

Kernel fp8_kernel();
Kernel int4_kernel();
Kernel int4_half_group_kernel();

// Adds up the parts that one of those left, and finishes their tiles.
Kernel join_kernel();

}  // namespace ng::portable
