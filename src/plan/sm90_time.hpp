// The time model: how long a call takes under a plan, in microseconds.
#pragma once

#include "plan/sm90_convert_plan.hpp"

namespace ng::sm90 {

// benchmarks/time_model fits these to its table of times on an H100, and rewrites the values here.
struct Costs {
  double memory_bytes_per_us = 2.93e+06;
  double l2_bytes_per_us = 1.22e+07;
  double reloads = 1.13;  // small M tiles that share weights do not all find them in L2

  // One K tile on one SM, by main loop: a fixed time, and a time for 64 rows or for 256 of N.
  double small_swap_ab = 0.135;
  double small_swap_ab_m = 0.189;
  double small_direct = 0.188;
  double small_direct_sharing = 0.293;  // beside the next kernel's CTA it has too few stages to hide latency
  double small_decoded = 0.312;
  double small_decoded_m = 0.0559;
  double swap_ab = 0.157;
  double swap_ab_m = 0.365;
  double decoded = 0.329;
  double decoded_m = 0.308;
  double decoded_half = 0.535;       // a factor for a tile of 128 weight rows
  double further_promotion = 0.326;  // adds this share to the time for the rows
  double small_wide = 0.441;         // in a weight-only tile
  double small_wide_m = 0.0803;
  double wide = 1.07;
  double wide_m = 0.578;
  double wide_half = 0.52;
  double wide_not_int4 = 1.16;
  double direct = 0.0561;
  double direct_n = 0.464;

  // Factors on the direct loop.
  double n160 = 1.1;
  double unpromoted = 0.918;
  double overflow = 1.34;     // the tile with overflow is the one that the others wait for
  double clock_drop = 0.294;  // added when every SM is busy

  // Storing 128 x 256 outputs.
  double exposed_output = 2.92;
  double hidden_output = 2.09;  // of a direct tile, which leave while the next is multiplied

  double large_launch = 1.77;
  double variable_launch = 2.68;
  double decoded_launch = 5.45;  // beside few rows, where its slower start shows
  double small_launch = 1.84;
  double prefetched_launch = 0.683;  // with half the SMs free, the next kernel prefetches at no cost
  double crowded_clusters = 0.408;   // the largest clusters crowd into some of the GPCs
  double split_k_part = 0.295;
  double split_k_output = 1.79;
  double fixed_tile = 0.96;  // a factor where rows are counted on the device, and the tile cannot follow them
  double fixed_decoded_tile = 1.19;

  // A pass of sm90-convert, besides its GEMM.
  double convert_launch = 2.55;
  double converted_per_us = 2.02e+06;  // weights

  // MoE layers in decode.
  double layer_bytes_per_us = 3.33e+06;
  double repeated_bytes_per_us = 9e+06;  // of an expert that another pair reads too
  double strip = 0.0318;                 // on one SM
  double decoded_strip = 0.0372;
  double wide_strip = 0.045;
  double decoded_vector = 0.0252;  // of hidden activations, which every down CTA quantises between its MMAs
  double pair_launch = 6.56;
  double expert_launch = 10;
  double expert_stage = 0.252;  // on one SM
  double decoded_expert_stage = 0.417;
  double wide_expert_stage = 0.367;
  double expert_down_tile = 0.409;  // besides its stages
  double expert_repeats = 0.0343;   // further tiles of popular experts, for each pair past eight tokens
  double tile_launch = 21;
  double up_k_tile = 0.366;  // no down tile starts before its expert's up tiles have finished
  double decoded_up_k_tile = 0.815;
  double down_tile = 0.289;  // besides its weights
  double clumping = 1.21;    // tokens share experts more often than by chance
};

// From the plan's shape alone.
double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs = {});
double estimate_time(const ConvertPlan& plan, const GemmProblem& problem, const Device& device,
                     const Costs& costs = {});

// Of a layer's kinds of plan, where several can serve it.
double estimate_pair_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});
double estimate_expert_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});
double estimate_tile_time(const MoeProblem& problem, const Device& device, const Costs& costs = {});

}  // namespace ng::sm90
