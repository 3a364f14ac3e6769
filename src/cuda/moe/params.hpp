// What the two kernels of an MoE pass are told. A pair is one (token, top-k slot), numbered token x top_k + slot.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"
#include "plan/moe_schedule.hpp"

namespace ng::gpu {

// A NaN that no router weight keeps: it marks a pair that has no expert.
inline constexpr uint32_t kNoExpert = 0xFFFFFFFF;

// e4m3 rows in the workspace, padded with zeros to whole groups, and a scale for each group.
struct GroupRows {
  uint8_t* data;
  float* scales;
  int row_bytes;
  int row_scales;  // a multiple of four
};

struct MoeParams {
  CUtensorMap gate_up_map, down_map;
  MoeSchedule schedule;
  Scales gate_up_scales, down_scales;
  int hidden_size, intermediate_size, top_k;
  uint32_t top_k_reciprocal;  // ceil(2^31 / top_k)

  // Written by the first kernel.
  GroupRows tokens;
  int* expert_table;  // row_begin, then tile_begin
  int* sorted_pairs;
  uint32_t* pair_weights;
  int* counters;

  // Written by the second.
  GroupRows hidden;  // one row for each sorted pair
  uint8_t* split_sums;
  uint8_t* partials;  // [place in the ring][pair][kPartialBytes]

  const float* hidden_scale;
  ng_activation activation;
  float limit;
  float routed_scale;
  View add, out;

  int stages, stage_bytes;
  int lookahead;  // blocks of K still to load when a block draws its next ticket
  int flags;
  unsigned long long* trace;

#ifdef __CUDACC__
  // Exact while pair x top_k < 2^31.
  __device__ __forceinline__ int token_of(int pair) const {
    return static_cast<int>(__umulhi(2 * pair, top_k_reciprocal));
  }
#endif
};

struct PrepareParams {
  MoeParams moe;
  View x, weights, ids, expert_map;
  int64_t first_token;  // of this pass; x, weights and ids start there, but not the scales of x
  const float* token_scale;
  int counter_count;
  int sort_blocks, weight_blocks;
  int prefetch_stages;  // how much of the first tickets' weights to pull into L2
  int prefetch_tickets;
};

}  // namespace ng::gpu
