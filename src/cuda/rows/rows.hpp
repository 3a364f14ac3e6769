// The row operations: sorting pairs into buckets, scattering rows, and gathering and summing them.
#pragma once

#include "core/rows.hpp"

namespace ng::gpu {

void load_sort_kernels();
size_t sort_pairs_workspace(const SortProblem& problem);
void sort_pairs(const SortProblem& problem, const Context& context);

void load_scatter_kernels();
void scatter_rows(const ScatterProblem& problem, void* stream);

void load_gather_kernels();
void gather_rows(const GatherProblem& problem, void* stream);

}  // namespace ng::gpu
