// The first kernel of each pass of sm90-convert.
#pragma once

#include "cuda/runtime/launch.hpp"

namespace ng::sm90 {

void load_convert_kernel();

// The int4 rows from `first_row` on become `to`: e4m3 integers, with their scales in FP32.
void convert_weights(const Weights& weights, int64_t first_row, const View& to,
                     const gpu::Placement& placement);

}  // namespace ng::sm90
