// Quantising a tensor with any layout of scales, and the gated activation, which may end in the same.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace ng::gpu {

void load_quantize_kernels();

// These depend on shapes alone. Only dynamic scales over very large blocks need any workspace.
size_t quantize_workspace(const QuantizeProblem& problem);
size_t act_and_mul_workspace(const ActivationProblem& problem);

// With a positive `max_blocks`, no launch has more thread blocks than that, and none starts early.
void quantize(const QuantizeProblem& problem, const Context& context, int max_blocks = 0);

void act_and_mul(const ActivationProblem& problem, const Context& context);

}  // namespace ng::gpu
