// Quantising a tensor with any layout of scales, and the gated activation, which may end in the same.
#pragma once

#include <cstddef>

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_quantize_kernels();

// These depend on shapes alone. Only dynamic scales over very large blocks need any workspace.
size_t workspace_bytes(const QuantizeProblem& problem);
size_t workspace_bytes(const ActivationProblem& problem);

void run(const QuantizeProblem& problem, const Placement& placement, void* workspace);
void run(const ActivationProblem& problem, const Placement& placement, void* workspace);

// Returns the GEMM with an e4m3 `a`, for which `memory` has plan::input_bytes.
GemmProblem with_quantized_a(GemmProblem problem, void* memory, const Placement& placement);

}  // namespace ng::gpu
