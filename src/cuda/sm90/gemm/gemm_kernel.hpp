// The product kernels, and what they are told.
#pragma once

#include <cuda.h>

#include <array>

#include "cuda/parts/hidden_output.hpp"
#include "cuda/parts/scale_table.hpp"
#include "plan/gemm_schedule.hpp"
#include "plan/sm90_gemm_layout.hpp"

namespace ng::sm90 {

// Tensor maps of one operand, with boxes of rising height. A tile loads the first that holds its rows: those
// past a group's last would cost traffic, and TMA is slow to fill in those past the tensor's edge.
template <int kCount>
struct Boxes {
  std::array<CUtensorMap, kCount> maps;
  std::array<int, kCount> rows;
  int count;

  [[nodiscard]] NG_HOST_DEVICE int holding(int needed) const {
    int index = 0;
    while (index + 1 < count && rows[index] < needed) ++index;
    return index;
  }
};

struct GemmOperand {
  gpu::ScaleTable scales;
  bool scales_last;  // they do not vary along K, and are applied after it
};

struct GemmParams {
  Boxes<2> weight_boxes;
  Boxes<5> token_boxes;
  CUtensorMap out_map;

  GemmSchedule schedule;
  int* tickets;   // a zeroed counter, or null to deal the tiles out in turn
  int lookahead;  // stages still to load when a block draws its next ticket
  GemmLayout layout;
  Grouping grouping;
  View groups;

  GemmOperand tokens, weights;
  const uint8_t* weight_data;
  int64_t weight_row_bytes;
  int weight_rows;  // in a group
  int k;
  View bias;
  bool has_factors;       // scales that come last, or a bias
  bool factors_by_token;  // they are the same for every weight row

  // A gated product's weights are gate and up, and its result goes to `hidden` instead of `out`.
  bool gated;
  gpu::Gating gating;
  gpu::GroupRows hidden;
  View out;
  bool out_is_aligned;  // its rows start and end on 16-byte boundaries

  int prefetch;  // blocks of K that a block asks L2 for while the stream's previous kernel finishes
  int handover;  // stages still to load when a block lets the stream's next kernel start
};

using GemmKernel = void (*)(GemmParams);

GemmKernel fp8_slim_kernel();
GemmKernel fp8_mixed_kernel();
GemmKernel fp8_thin_full_kernel(int columns);  // up to 192
GemmKernel fp8_wide_full_kernel(int columns);
GemmKernel fp8_unpromoted_kernel(int columns);
GemmKernel int4_slim_kernel();
GemmKernel int4_mixed_kernel();
GemmKernel int4_half_group_slim_kernel();
GemmKernel int4_half_group_mixed_kernel();

// Each of its threads zeroes one counter.
using ZeroKernel = void (*)(int*);
ZeroKernel zero_tickets_kernel();

}  // namespace ng::sm90
