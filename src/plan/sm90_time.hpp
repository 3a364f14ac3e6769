// The time model: how long a call takes under a plan, in microseconds.
#pragma once

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {

// benchmarks/time_model fits these to its table of times on an H100, and rewrites the values here.
struct Costs {
  double memory_bytes_per_us = 2.93e+06;
  double l2_bytes_per_us = 1.24e+07;
  double reloads = 1.12;  // small M tiles that share weights do not all find them in L2

  // One K tile on one SM, by main loop: a fixed time, and a time for 64 rows or for 256 of N.
  double small_swap_ab = 0.135;
  double small_swap_ab_m = 0.189;
  double small_direct = 0.194;
  double small_direct_sharing = 0.296;  // beside the next kernel's CTA it has too few stages to hide latency
  double small_decoded = 0.27;
  double small_decoded_m = 0.08;
  double swap_ab = 0.167;
  double swap_ab_m = 0.365;
  double decoded = 0.47;
  double decoded_m = 0.21;
  double direct = 0.055;
  double direct_n = 0.478;

  // Factors on the direct loop.
  double n160 = 1.06;
  double unpromoted = 0.9;
  double overflow = 1.34;     // the tile with overflow is the one that the others wait for
  double clock_drop = 0.296;  // added when every SM is busy

  // Storing 128 x 256 outputs.
  double exposed_output = 2.52;
  double hidden_output = 1.7;  // of a direct tile, which leave while the next is multiplied

  double large_launch = 1.83;
  double variable_launch = 2.8;
  double small_launch = 1.63;
  double prefetched_launch = 0.8;   // with half the SMs free, the next kernel prefetches at no cost
  double crowded_clusters = 0.496;  // the largest clusters crowd into some of the GPCs
  double split_k_part = 0.27;
  double split_k_output = 2.12;
  double fixed_tile = 0.9;  // a factor where rows are counted on the device, and the tile cannot follow them

  // MoE layers in decode.
  double layer_bytes_per_us = 3.32e+06;
  double repeated_bytes_per_us = 1.09e+07;  // of an expert that another pair reads too
  double pair_sm_bytes_per_us = 5.65e+04;
  double pair_launch = 4.88;
  double tile_launch = 16.3;
  double up_k_tile = 0.443;  // no down tile starts before its expert's up tiles have finished
  double clumping = 1.26;    // tokens share experts more often than by chance
};

// From the plan's shape alone.
double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs = {});

// Of a layer's two kinds of plan, where both can serve it.
double estimate_pair_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});
double estimate_tile_time(const MoeProblem& problem, const Costs& costs = {});

}  // namespace ng::sm90
