// The steps that GEMMs and layers are made of. Between them, quantised activations are kept as FP32 values
// that are exactly code times scale, in dense rows.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "cpu/kernels.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {

// Reads a row of activations, and quantises it unless it has scales already or the call is weight-only. The
// origin's group also picks the static scale. For `weight`, see MoeProblem::weight_on_input.
void load_row(const View& source, Origin origin, const InputScaling& scaling, float* values,
              float weight = 1.0F);

// The same for every row of a pass, in parallel.
void load_rows(const View& source, const Runs& runs, const InputScaling& scaling, int max_threads,
               float* values);

// One tile of input x weights^T + bias. `input` holds the rows of the tile's pass, and `sums` is where the
// tile's first element goes. The bias may be absent.
void compute_sums(Kernel kernel, const Tile& tile, const float* input, const Weights& weights,
                  const View& bias, float* sums, int64_t sums_stride);

// One tile of a pass's hidden activations. Row r of the pass is token token_of_row[r], or r if that is null.
void compute_hidden(Kernel kernel, const Experts& experts, const Tile& tile, const float* tokens,
                    const int32_t* token_of_row, float* hidden);

// compute_sums, plus `add`, into the caller's `out`.
void compute_output(Kernel kernel, const Tile& tile, const float* input, const Weights& weights,
                    const View& bias, const View& out, const View& add = {});

}  // namespace ng::cpu
