// What a decode kernel is told. Each line of parameters is a cache miss, so they come roughly in order of
// use.
#pragma once

#include <cuda.h>

#include "cuda/moe/params.hpp"
#include "cuda/parts/span.hpp"

namespace ng::sm90 {

// Scales, zero points or global scales. The plan sees to it that their strides are this small.
struct RowTable {
  const uint8_t* data = nullptr;  // null if there are none
  int expert_bytes = 0, row_bytes = 0, k_tile_bytes = 0;
  int row_shift = 0;
  int wanted = 0, wanted_last = 0;  // bytes that a row has for a K tile, and for its last one
  int shift = 0;                    // log2 of an element's bytes
  ng_format dtype = NG_FLOAT32;

  // From the start of the table.
  [[nodiscard]] NG_HOST_DEVICE int64_t offset(int expert, int row, int k_tile) const {
    return int64_t{expert} * expert_bytes + int64_t{row >> row_shift} * row_bytes +
           int64_t{k_tile} * k_tile_bytes;
  }
};

using gpu::Span;

// As a pdl_trigger: the next kernel starts when this one's CTAs have ended.
inline constexpr int kNoTrigger = -1;

struct DecodeParams {
  int pairs, stages;
  Divisor top_k, k_tiles;
  int n, k;
  int shared_id;         // of the expert whose weights lie apart, or -1
  int pdl_trigger;       // stages still to load when an up CTA lets the down kernel start
  int strips;            // that a down CTA owns along N
  bool straddles;        // long rows of weights start inside cache lines, which must last in L2
  bool quantizes_early;  // there is one token, and every pair quantises it with the scale of its row
  RowTable scales;
  const uint8_t* shared_scales;
  // Worth asking L2 for while the routing is found.
  Span shared_weights[2];  // NOLINT(modernize-avoid-c-arrays): device code reads it
  gpu::Inputs inputs;
  float* hidden;  // [pair][I]
  gpu::Epilogue epilogue;

  int tokens;
  float routed_scale;
  ng_format out_dtype;
  uint16_t* out;
  const uint16_t* add;  // or null
  int64_t out_stride, add_stride;

  // Only for sm90-experts.
  Divisor n_tiles, ctas;
  bool late_scales;          // of FP8 weights, which are then applied after the last K tile
  uint16_t* expert_outputs;  // [pair][H], in bf16
  int* progress;             // see expert_combine.cuh

  RowTable seconds;  // zero points or global scales
  CUtensorMap map, shared_map;
};

}  // namespace ng::sm90
