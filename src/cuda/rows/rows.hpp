// The row operations: sorting pairs into buckets, scattering rows, and gathering and summing them.
#pragma once

#include "core/rows.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_sort_kernels(bool portable);
size_t workspace_bytes(const SortProblem& problem, bool portable);
void run(const SortProblem& problem, const Placement& placement, void* workspace);

void load_scatter_kernels();
void run(const ScatterProblem& problem, const Placement& placement, void* workspace);

// out = scale x sum + add, which also ends an MoE layer. `add` is optional, has out's dtype, and may be out.
struct ScaledGather : GatherProblem {
  float scale = 1.0F;
  View add{};
  bool in_order = false;  // there are no `rows`, and each token has its own row of x
};

void load_gather_kernels();
void gather_rows(const ScaledGather& problem, const Placement& placement);

inline void run(const GatherProblem& problem, const Placement& placement, void* /*workspace*/) {
  gather_rows({problem}, placement);
}

}  // namespace ng::gpu
