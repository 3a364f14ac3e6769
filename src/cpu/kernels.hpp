// The GEMM that every CPU operation is built on: FP32 rows times quantised weights, read in place.
#pragma once

#include <array>
#include <cstdint>

#include "core/problem.hpp"
#include "plan/cpu_plan.hpp"

namespace ng::cpu {

// out[m, n] = sum over k of input[m, k] * weights[group, first_row + n, k], the weights' scales included.
// An element's bits depend on its two rows and the instruction set, never on the size of the GEMM.
struct GemmTask {
  const float* input = nullptr;         // rows of weights->cols values, scales already applied
  const int32_t* input_rows = nullptr;  // optional: row m is input's row input_rows[m]
  int rows = 0;

  const Weights* weights = nullptr;  // as GemmProblem's b
  int64_t group = 0;
  int64_t first_row = 0;  // a multiple of 8
  int cols = 0;

  float* out = nullptr;  // its rows are written up to the next multiple of 8 columns
  int64_t out_stride = 0;
};

using Kernel = void (*)(const GemmTask& task);  // runs on the calling thread

// One instance of gemm_kernel.hpp each: a kernel for each row of kFormats.
using Kernels = std::array<Kernel, kFormats.size()>;
extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

Kernel kernel_for(plan::InstructionSet instructions, WeightFormat format);

plan::InstructionSet best_instruction_set();

}  // namespace ng::cpu
