// Quantising a tensor with any layout of scales, and the gated activation, which may end in the same.
#pragma once

#include <cstddef>

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_quantize_kernels();

// These depend on shapes alone. Only dynamic scales over very large blocks need any workspace.
size_t quantize_workspace(const QuantizeProblem& problem);
size_t act_and_mul_workspace(const ActivationProblem& problem);

void quantize(const QuantizeProblem& problem, const Context& context, int sms);
void act_and_mul(const ActivationProblem& problem, const Context& context, int sms);

// Returns the product with an e4m3 `a`, for which `memory` has plan::input_bytes.
GemmProblem with_quantized_a(GemmProblem problem, void* memory, const Placement& placement);

}  // namespace ng::gpu
