// The sum over top-k that ends a layer of sm90-experts.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/decode/params.hpp"

namespace ng::sm90 {

void load_combine_kernel();

// `params` are the down kernel's.
void launch_combine(const DecodeParams& params, const gpu::Placement& placement);

}  // namespace ng::sm90
