// TMA descriptors. They travel as kernel parameters, so a captured graph depends on no memory of ours.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace ng::gpu {

// Boxes of `box_rows` by 128 bytes, or 128 elements if they are smaller, of one group, swizzled, and zero
// past every edge. Coordinates: byte in the row, row, group. `fetch`: the bytes of a row that L2 fetches on a
// miss, 128 or 256.
CUtensorMap tensor_map(const View& view, int box_rows, int fetch = 256);

// The same, but a box has `box_rows` gate rows and then the matching up rows.
// Coordinates: column, channel, 0, expert.
CUtensorMap gate_up_tensor_map(const View& gate_up, int box_rows);

}  // namespace ng::gpu
