// A decode step, where latency is all that separates a layer from the memory limit. Each (token, expert) pair
// is a matrix-vector product, so there is no sort kernel, no counter and no combine: both kernels work out
// their share from the ids and start streaming. Pairs with the same expert read it at the same time, once
// from memory.
//
// A block of each kernel fits one SM, and the down weights load while the up kernel drains.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::sm90 {

void load_pair_up_kernels(int max_shared_bytes);
void launch_pair_up(const gpu::PairParams& params, ng_format weights, const gpu::Placement& placement);

void load_pair_down_kernels(int max_shared_bytes);
void launch_pair_down(const gpu::PairParams& params, ng_format weights, const gpu::Placement& placement);

}  // namespace ng::sm90
