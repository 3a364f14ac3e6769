// The row operations: sorting pairs into buckets, scattering rows, and gathering and summing them.
#pragma once

#include "core/rows.hpp"

namespace ng::gpu {

// A `max_blocks` of 0 is no limit.
void load_sort_kernels(bool portable);
size_t sort_pairs_workspace(const SortProblem& problem, bool portable);
void sort_pairs(const SortProblem& problem, const Context& context, int max_blocks = 0);

void load_scatter_kernels();
void scatter_rows(const ScatterProblem& problem, Stream stream);

// out = scale x sum + add, which also ends an MoE layer. `add` is optional, has out's format, and may be out.
struct ScaledGather : GatherProblem {
  float scale = 1.0F;
  View add{};
};

void load_gather_kernels();
void gather_rows(const ScaledGather& problem, Stream stream, int max_blocks = 0);

}  // namespace ng::gpu
