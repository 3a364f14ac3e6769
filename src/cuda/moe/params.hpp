// What the MoE kernels are told. A pair is one (token, top-k slot), numbered token x top_k + slot.
#pragma once

#include <cuda.h>

#include "cuda/parts/gemm.hpp"
#include "cuda/parts/span.hpp"
#include "cuda/ptx/l2_policy.hpp"
#include "plan/moe_schedule.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::gpu {

// One pass's share of the call's inputs.
struct Inputs {
  View x, weights, ids, expert_map;
  StaticScale token_scale;
  bool row_scales;  // otherwise, whether a token's groups share the scale of its largest value
  bool weight_on_input;
  int first_token;  // of this pass; x, weights and ids start there, but not the scales of x
  int experts;

  static Inputs of(const MoeProblem& problem, int64_t first_token) {
    const InputScaling& scaling = problem.token_scaling;
    return {.x = from_row(problem.x, first_token),
            .weights = from_row(problem.weights, first_token),
            .ids = from_row(problem.ids, first_token),
            .expert_map = problem.expert_map,
            .token_scale = scaling.static_scale,
            .row_scales = problem.x.dtype != NG_E4M3 && !scaling.static_scale.present() && !scaling.per_group,
            .weight_on_input = problem.weight_on_input,
            .first_token = static_cast<int>(first_token),
            .experts = problem.experts()};
  }
};

// Its rank is how many live pairs come before it in the pass.
struct alignas(8) SortedPair {
  int pair, rank;
};

struct WeightMaps {
  CUtensorMap gate_up, down;
};

struct MoeParams {
  // The layer itself, and one pass's share of the output.
  WeightMaps maps;
  Divisor top_k;
  float routed_scale;
  int shared_id;                      // of the expert whose weights lie apart, or -1
  bool up_straddles, down_straddles;  // long rows of weights start inside cache lines, which must last in L2
  Gemm up, down;                      // up.k is H, and down.k is I
  View add, out;
  MoeSchedule schedule;
  int most_sparse_pairs;  // that may be live, for sparse_schedule to fit the ring

  // Written by the prepare kernel, though the tokens may be x itself.
  GroupRows tokens;
  Divisor pairs_in_token_row;  // top-k, or 1 where each pair has a row of its own
  int* expert_table;           // row_begin, then tile_begin
  SortedPair* sorted_pairs;
  sm90::LivePairs* live_pairs;  // for the tokens of each combine ticket
  int* counters;

  // Written by the MoE kernel, as is up.epilogue.hidden, which has one row for each sorted pair.
  uint8_t* expert_outputs;  // [place in the ring][rank][kExpertOutputBytes]

  sm90::StageLayout stages;
  int first_bias;  // in shared memory
  int tile_m;
  int burst;                     // stages that are loaded together
  int lookahead;                 // stages still to load when a CTA draws its next ticket
  ptx::L2Policy outputs_policy;  // evict-last where they are meant to stay in L2
  Span first_weights;            // of the first experts, which are asked of L2 while the kernel waits
  bool has_late_step;            // late scales, or a bias
  bool constant_token_scales, constant_hidden_scales;  // along K

  // Last, so that other layers never fetch these.
  CUtensorMap full_hidden_map, tallest_hidden_map;  // with boxes of up to 128 rows, and of the plan's tile_m
  WeightMaps shared_maps;
  Gemm shared_up, shared_down;
  MoeSchedule sparse_schedule;
};

// What the prepare kernel needs of MoeParams. A launch costs the host time for each byte of parameters.
struct PreparedPass {
  Divisor top_k;
  MoeSchedule schedule;
  GroupRows tokens;
  int *expert_table, *counters;
  SortedPair* sorted_pairs;
  sm90::LivePairs* live_pairs;

  static PreparedPass of(const MoeParams& moe) {
    return {moe.top_k,    moe.schedule,     moe.tokens,    moe.expert_table,
            moe.counters, moe.sorted_pairs, moe.live_pairs};
  }
};

struct PrepareParams {
  Inputs inputs;
  int sort_ctas;
  int* share_counts;  // [sorting CTA][expert], or null where each of them counts all the pairs itself
  bool writes_tokens, by_pair, in_fragment_order, weight_only;  // the rows of moe.tokens

  // Filled in by launch_prepare.
  int sort_share;      // pairs that a sorting CTA places
  Divisor list_pairs;  // of a combine ticket
  int listing_ctas, ctas;
  bool rehearse, has_few_pairs;

  PreparedPass moe;
};

}  // namespace ng::gpu
