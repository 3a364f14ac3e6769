// The portable GEMM kernels, and what they are told.
#pragma once

#include "cuda/parts/gemm.hpp"
#include "plan/gemm_schedule.hpp"
#include "plan/portable_layout.hpp"

namespace ng::portable {

struct Operand {
  const uint8_t* data;
  int64_t group_bytes, row_bytes;

  [[nodiscard]] NG_HOST_DEVICE const uint8_t* at(uint32_t group) const { return data + group * group_bytes; }
};

struct Params {
  GemmSchedule schedule;
  Layout layout;
  Grouping grouping;
  View groups;

  Operand tokens, weights;
  gpu::Gemm gemm;  // every scale is applied at promotion
  // If present, row r of the GEMM is the token first_token + row_tokens[r].
  const int* row_tokens;
  int first_token;

  View out;             // of a gated GEMM, only if it is weight-only: its activations go there
  bool out_is_aligned;  // its rows start and end on 16-byte boundaries

  float* parts;  // of split-K, or null
  int64_t part_stride, part_row_stride;
};

using Kernel = void (*)(Params);

// The files in instances/ define it for each row of kKernels.
template <WeightFormat kFormat, MmaType kMma = MmaType::kE4m3>
Kernel compiled();

// Adds up the parts that one of those left, and finishes their tiles.
Kernel join_kernel();

}  // namespace ng::portable
