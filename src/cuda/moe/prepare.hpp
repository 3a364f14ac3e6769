// The first kernel of an MoE pass.
#pragma once

#include "cuda/moe/params.hpp"

namespace ng::gpu {

void load_prepare_kernel();

// Sets params.weight_blocks itself.
void launch_prepare(PrepareParams& params, void* stream);

}  // namespace ng::gpu
