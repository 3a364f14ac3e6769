// Activations that a GPU call quantises into its workspace.
#pragma once

#include "core/problem.hpp"

namespace ng::plan {

// `rows` as e4m3 at `memory`, with each row padded to whole groups. The scales follow, unless they are
// static.
View quantized_view(const View& rows, const InputScaling& scaling, void* memory);

// The same for new rows with a scale for each group of 128.
View grouped_rows(int64_t groups, int64_t rows, int64_t cols, void* memory);

// What the padded rows take, without scales.
size_t padded_bytes(const View& rows);

// What that view takes, rounded up so that another may follow it.
size_t quantized_bytes(const View& rows, const InputScaling& scaling);

// Room for the quantiser's own workspace, which only very long rows need.
size_t quantizer_bytes(const View& rows, const InputScaling& scaling);

// Both of those, or nothing for rows that are multiplied as they are.
size_t input_bytes(const View& rows, const InputScaling& scaling);

// The problem as a kernel gets it, but without the data of activations that the call quantises.
GemmProblem as_quantized(GemmProblem problem);

// The two GEMMs of a masked layer. The first has no `out`; the second reads its activations from `hidden`.
GemmProblem up_gemm(const MaskedMoeProblem& layer);
GemmProblem down_gemm(const MaskedMoeProblem& layer, void* hidden);

// A layer's hidden activations: e4m3 with a scale for each group, or in a weight-only layer bf16, which
// unlike fp16 cannot overflow.
View hidden_rows(const Experts& experts, int64_t groups, int64_t rows, void* memory);
View hidden_view(const MaskedMoeProblem& layer, void* hidden);
size_t hidden_bytes(const View& hidden);

// A GEMM with `add` first writes its product to `memory`.
GemmProblem before_add(GemmProblem problem, void* memory);
size_t before_add_bytes(const GemmProblem& problem);

}  // namespace ng::plan
