// The second kernel of an MoE pass on Hopper.
#pragma once

#include "cuda/moe/params.hpp"

namespace ng::sm90 {

void load_moe_kernel(int max_shared_bytes);
void launch_moe_kernel(const gpu::MoeParams& params, int blocks, void* stream);

}  // namespace ng::sm90
