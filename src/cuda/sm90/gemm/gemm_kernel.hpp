// The product kernels, and what they are told.
#pragma once

#include <cuda.h>

#include <array>

#include "cuda/parts/hidden_output.hpp"
#include "cuda/parts/scale_table.hpp"
#include "plan/gemm_schedule.hpp"
#include "plan/sm90_gemm_layout.hpp"

namespace ng::sm90 {

// The rising heights of the boxes in one operand's tensor maps. A tile loads the first that holds its rows:
// those past a group's last would cost traffic, and TMA is slow to fill in those past the tensor's edge.
template <int kCount>
struct Boxes {
  std::array<int, kCount> rows;
  int count;

  [[nodiscard]] NG_HOST_DEVICE int holding(int needed) const {
    int index = 0;
    for (int i = 1; i < kCount; ++i) index += i < count && rows[i - 1] < needed ? 1 : 0;
    return index;
  }
};

struct GemmOperand {
  gpu::ScaleTable scales;
  bool scales_last;  // they do not vary along K, and are applied after it
};

// What a block needs for its first load comes first, in few lines of the constant cache.
struct GemmParams {
  GemmSchedule schedule;
  Grouping grouping;
  bool loads_scales;      // full tiles need none where all come last
  bool block_scaled;      // tokens in 1 x 128 groups, and weights in 128 x 128 blocks
  bool has_factors;       // scales that come last, or a bias
  bool factors_by_token;  // they are the same for every weight row
  bool gated;             // the weights are gate and up, and the result goes to `hidden` instead of `out`
  bool out_is_aligned;    // its rows start and end on 16-byte boundaries
  bool hands_off;         // full tiles may leave through a helper warp
  int prefetch;           // blocks of K that a block asks L2 for while the stream's previous kernel finishes
  int handover;           // stages still to load when a block lets the stream's next kernel start
  int weight_rows;        // in a group
  int k;
  GemmLayout layout;
  Boxes<2> weight_boxes;
  Boxes<5> token_boxes;
  gpu::Gating gating;

  GemmOperand tokens, weights;
  const uint8_t* weight_data;
  int64_t weight_row_bytes;
  int* tickets;   // a zeroed counter, or null to deal the tiles out in turn
  int lookahead;  // stages still to load when a block draws its next ticket
  View groups, bias, out;
  gpu::GroupRows hidden;

  std::array<CUtensorMap, 2> weight_maps;
  std::array<CUtensorMap, 5> token_maps;
  CUtensorMap warp_out_map, tile_out_map;  // with boxes of 16 and 128 rows
};

using GemmKernel = void (*)(GemmParams);

GemmKernel fp8_slim_kernel();
GemmKernel fp8_mixed_kernel();
GemmKernel fp8_thin_full_kernel(int columns);  // up to 192
GemmKernel fp8_wide_full_kernel();
GemmKernel fp8_unpromoted_kernel(int columns);
GemmKernel int4_slim_kernel();
GemmKernel int4_mixed_kernel();
GemmKernel int4_half_group_slim_kernel();
GemmKernel int4_half_group_mixed_kernel();

// Each of its threads zeroes one counter.
using ZeroKernel = void (*)(int*);
ZeroKernel zero_tickets_kernel();

}  // namespace ng::sm90
