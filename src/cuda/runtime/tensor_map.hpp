// TMA descriptors. They travel as kernel parameters, so a captured graph depends on no memory of ours.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace ng::gpu {

// Boxes of 128 rows by 128 bytes of one group of an e4m3 view, swizzled for wgmma, zero past every edge.
CUtensorMap weight_tensor_map(const View& weights);

}  // namespace ng::gpu
