// The time model: how long a call takes under a plan, in microseconds.
#pragma once

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {

// benchmarks/time_model fits these to its table of times on an H100, and rewrites the values here.
struct Costs {
  double memory_bytes_per_us = 2.93e+06;
  double l2_bytes_per_us = 1.24e+07;
  double reloads = 1.13;  // small M tiles that share weights do not all find them in L2

  // One K tile on one SM, by main loop: a fixed time, and a time for 64 rows or for 256 of N.
  double small_swap_ab = 0.135;
  double small_swap_ab_m = 0.189;
  double small_direct = 0.188;
  double small_direct_sharing = 0.293;  // beside the next kernel's CTA it has too few stages to hide latency
  double small_decoded = 0.318;
  double small_decoded_m = 0.0701;
  double swap_ab = 0.157;
  double swap_ab_m = 0.365;
  double decoded = 0.378;
  double decoded_m = 0.285;
  double decoded_half = 0.54;        // a factor for a tile of 128 weight rows
  double further_promotion = 0.329;  // adds this share to the time for the rows
  double small_wide = 0.445;         // in a weight-only tile
  double small_wide_m = 0.118;
  double wide = 1.04;
  double wide_m = 0.59;
  double wide_half = 0.515;
  double wide_not_int4 = 1.19;
  double direct = 0.0566;
  double direct_n = 0.478;

  // Factors on the direct loop.
  double n160 = 1.05;
  double unpromoted = 0.9;
  double overflow = 1.34;     // the tile with overflow is the one that the others wait for
  double clock_drop = 0.296;  // added when every SM is busy

  // Storing 128 x 256 outputs.
  double exposed_output = 2.65;
  double hidden_output = 1.8;  // of a direct tile, which leave while the next is multiplied

  double large_launch = 1.79;
  double variable_launch = 3.2;
  double decoded_launch = 5.3;  // beside few rows, where its slower start shows
  double small_launch = 1.71;
  double prefetched_launch = 0.725;  // with half the SMs free, the next kernel prefetches at no cost
  double crowded_clusters = 0.446;   // the largest clusters crowd into some of the GPCs
  double split_k_part = 0.286;
  double split_k_output = 1.84;
  double fixed_tile = 0.97;  // a factor where rows are counted on the device, and the tile cannot follow them
  double fixed_decoded_tile = 1.15;

  // MoE layers in decode.
  double layer_bytes_per_us = 3.11e+06;
  double repeated_bytes_per_us = 1.02e+07;  // of an expert that another pair reads too
  double strip = 0.0321;                    // on one SM
  double decoded_strip = 0.0435;
  double wide_strip = 0.053;
  double pair_launch = 6.75;
  double tile_launch = 22.3;
  double up_k_tile = 0.377;  // no down tile starts before its expert's up tiles have finished
  double decoded_up_k_tile = 0.757;
  double down_tile = 0.55;  // besides its weights
  double clumping = 1.45;   // tokens share experts more often than by chance
};

// From the plan's shape alone.
double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs = {});

// Of a layer's two kinds of plan, where both can serve it.
double estimate_pair_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});
double estimate_tile_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});

}  // namespace ng::sm90
