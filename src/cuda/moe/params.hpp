// What the MoE kernels are told. A pair is one (token, top-k slot), numbered token x top_k + slot.
#pragma once

#include <cuda.h>

#include "cuda/parts/hidden_output.hpp"
#include "cuda/parts/scale_table.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::gpu {

struct TopK {
  int count;
  uint32_t reciprocal;  // ceil(2^31 / count)

  // Exact while pair x count < 2^31.
  [[nodiscard]] NG_HOST_DEVICE int token_of(int pair) const {
    return static_cast<int>(uint64_t{2U * static_cast<uint32_t>(pair)} * reciprocal >> 32);
  }
};

// One pass's share of the call's inputs.
struct Inputs {
  View x, weights, ids, expert_map;
  const float* token_scale;  // static
  bool row_scales;           // otherwise, whether a token's groups share the scale of its largest value
  int first_token;           // of this pass; x, weights and ids start there, but not the scales of x
  int experts;
};

// The layer itself, and one pass's share of the output.
struct Layer {
  CUtensorMap gate_up_map, down_map;
  ScaleTable gate_up_scales, down_scales;
  int hidden_size;
  Gating gating;
  TopK top_k;
  float routed_scale;
  View add, out;
};

// ---- For plans that work tile by tile

// A NaN that no router weight keeps: it marks a pair that has no expert.
inline constexpr uint32_t kNoExpert = 0xFFFFFFFF;

struct MoeParams : Layer {
  MoeSchedule schedule;

  // Written by the first kernel.
  GroupRows tokens;
  int* expert_table;  // row_begin, then tile_begin
  int* sorted_pairs;
  uint32_t* pair_weights;
  int* counters;

  // Written by the second.
  GroupRows hidden;   // one row for each sorted pair
  uint8_t* partials;  // [place in the ring][pair][kPartialBytes]

  sm90::StageLayout stages;
  bool scales_last;  // the weights' scales do not vary along K, and are applied after it
  int lookahead;     // stages still to load when a block draws its next ticket
  bool partials_in_l2;
  bool burst;                                          // stages are loaded two at a time
  bool constant_token_scales, constant_hidden_scales;  // along K
};

struct PrepareParams {
  MoeParams moe;
  Inputs inputs;
  int sort_blocks;

  // Filled in by launch_prepare.
  int sort_share;  // pairs that a sorting block places
  int weight_blocks, blocks;
  bool rehearse;
};

// ---- For plans that work pair by pair

struct PairParams : Layer {
  Inputs inputs;
  float* hidden;  // [pair][I]
  int pairs;
  int stages;
  int column_groups;  // of sixteen, that a down block owns
  int handover;       // stages still to load when an up block lets the down kernel start
};

}  // namespace ng::gpu
