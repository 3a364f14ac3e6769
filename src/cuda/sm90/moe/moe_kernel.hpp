// The second kernel of an MoE pass on Hopper, one for each kind of weights.
#pragma once

#include "cuda/moe/params.hpp"

namespace ng::sm90 {

using MoeKernel = void (*)(gpu::MoeParams);

MoeKernel fp8_moe_kernel();
MoeKernel int4_moe_kernel();
MoeKernel int4_half_group_moe_kernel();

}  // namespace ng::sm90
