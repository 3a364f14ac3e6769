// What the GEMM kernel is told.
#pragma once

#include <cuda.h>

#include <array>

#include "cuda/parts/gemm.hpp"
#include "plan/gemm_schedule.hpp"
#include "plan/sm90_layout.hpp"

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

// What a CTA needs for its first load comes first, in few lines of the constant cache.
struct GemmParams {
  GemmSchedule schedule;
  Grouping grouping;
  bool loads_scales;    // the large-M kernel needs none where all are late
  bool block_scaled;    // tokens in 1 x 128 groups, and weights in 128 x 128 blocks
  bool has_late_step;   // late scales, or a bias
  bool late_by_token;   // that step is the same for every weight row
  bool out_is_aligned;  // its rows start and end on 16-byte boundaries
  bool has_store_warp;  // which sends full tiles out while the consumers go on
  int prefetch;         // K tiles that a CTA asks L2 for while the stream's previous kernel finishes
  int pdl_trigger;      // stages still to load when a CTA lets the stream's next kernel start
  GemmLayout layout;
  Boxes<2> weight_boxes;
  Boxes<5> token_boxes;
  gpu::Gemm gemm;

  const uint8_t* weight_data;
  int64_t weight_row_bytes;
  int* tickets;   // a zeroed counter, or null to deal the tiles out in turn
  int lookahead;  // stages still to load when a CTA draws its next ticket
  View groups, out;

  std::array<CUtensorMap, 2> weight_maps;
  std::array<CUtensorMap, 5> token_maps;
  CUtensorMap warp_out_map, tile_out_map;  // with boxes of 16 and 128 rows
};

// Where a tile's rows are, in the tokens and in the output.
struct TileRows {
  int first_row, rows, n_tile;
  int token_group;
};

}  // namespace ng::sm90
