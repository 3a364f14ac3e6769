// The kernels that prepare an MoE pass.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_prepare_kernels();
void launch_prepare(PrepareParams& params, const Placement& placement);

}  // namespace ng::gpu
