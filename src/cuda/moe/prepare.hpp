// The first kernel of an MoE pass.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_prepare_kernel();
void launch_prepare(PrepareParams& params, const Placement& placement);

}  // namespace ng::gpu
