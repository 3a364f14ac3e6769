// The two kernels of a decode step.
#pragma once

#include "cuda/moe/params.hpp"

namespace ng::sm90 {

void load_pair_kernels(int max_shared_bytes);
void launch_pair_up(const gpu::PairParams& params, int blocks, void* stream);
void launch_pair_down(const gpu::PairParams& params, void* stream);

}  // namespace ng::sm90
