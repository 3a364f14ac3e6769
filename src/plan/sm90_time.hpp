// The time model: how long a call takes under a plan, in microseconds.
#pragma once

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {

// benchmarks/time_model fits these to its table of times on an H100, and rewrites the values here.
struct Costs {
  double memory_bytes_per_us = 2.9e6;
  double l2_bytes_per_us = 12.6e6;
  double reloads = 1.12;  // small M tiles that share weights do not all find them in L2

  // One K tile on one SM, by main loop: a fixed time, and a time for 64 rows or for 256 of N.
  double small_swap_ab = 0.148;
  double small_swap_ab_m = 0.167;
  double small_direct = 0.213;
  double small_direct_sharing = 0.28;  // beside the next kernel's CTA it has too few stages to hide latency
  double small_decoded = 0.27;
  double small_decoded_m = 0.08;
  double swap_ab = 0.177;
  double swap_ab_m = 0.376;
  double decoded = 0.47;
  double decoded_m = 0.21;
  double direct = 0.05;
  double direct_n = 0.478;

  // Factors on the direct loop.
  double n160 = 1.04;
  double unpromoted = 0.9;
  double overflow = 1.3;      // the tile with overflow is the one that the others wait for
  double clock_drop = 0.293;  // added when every SM is busy

  // Storing 128 x 256 outputs.
  double exposed_output = 2.5;
  double hidden_output = 1.5;  // of a direct tile, which leave while the next is multiplied

  double large_launch = 2.3;
  double variable_launch = 2.8;
  double small_launch = 1.85;
  double prefetched_launch = 0.8;  // with half the SMs free, the next kernel prefetches at no cost
  double crowded_clusters = 0.6;   // the largest clusters crowd into some of the GPCs
  double split_k_part = 0.19;
  double split_k_output = 2.1;
  double fixed_tile = 1.1;  // a factor where rows are counted on the device, and the tile cannot follow them
};

// From the plan's shape alone.
double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs = {});

}  // namespace ng::sm90
