// TMA descriptors. They travel as kernel parameters, so a captured graph depends on no memory of ours.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace ng::gpu {

// Boxes of `box_rows` by 128 bytes of one group of an e4m3 view, swizzled for wgmma, zero past every edge.
// Coordinates: column, row, group.
CUtensorMap weight_tensor_map(const View& weights, int box_rows);

// The same, but a box has `box_rows` gate rows and then the matching up rows.
// Coordinates: column, channel, 0, expert.
CUtensorMap gate_up_tensor_map(const View& gate_up, int box_rows);

}  // namespace ng::gpu
