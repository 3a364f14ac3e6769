// The second kernel of an MoE pass on Hopper.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::sm90 {

void load_moe_kernel(int max_shared_bytes);
void launch_moe_kernel(const gpu::MoeParams& params, const gpu::Placement& placement);

}  // namespace ng::sm90
