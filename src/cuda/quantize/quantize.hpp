// Quantising a tensor to e4m3, with any layout of scales.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace ng::gpu {

void load_quantize_kernels();

// Depends on shapes alone. Only dynamic scales over very large blocks need any.
size_t quantize_workspace(const QuantizeProblem& problem);

void quantize(const QuantizeProblem& problem, const Context& context);

}  // namespace ng::gpu
