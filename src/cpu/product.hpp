// The product that every CPU operation is built on: FP32 rows times e4m3 or int4 weights, read in place.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "plan/cpu_plan.hpp"

namespace ng::cpu {

// out[m, n] = sum over k of input[m, k] * weights[group, first_row + n, k], the weights' scales included.
// An element's bits depend on its two rows and the instruction set, never on the size of the product.
struct Product {
  const float* input = nullptr;         // rows of weights->cols values, scales already applied
  const int32_t* input_rows = nullptr;  // optional: row m is input's row input_rows[m]
  int rows = 0;

  const View* weights = nullptr;  // as GemmProblem's b
  int64_t group = 0;
  int64_t first_row = 0;  // a multiple of 8
  int cols = 0;

  float* out = nullptr;  // its rows are written up to the next multiple of 8 columns
  int64_t out_stride = 0;
};

// Runs on the calling thread.
void multiply(plan::InstructionSet instructions, const Product& product);

plan::InstructionSet best_instruction_set();

// One instance of product_kernel.hpp each.
void multiply_portable(const Product& product);
void multiply_avx2(const Product& product);
void multiply_avx512(const Product& product);

}  // namespace ng::cpu
