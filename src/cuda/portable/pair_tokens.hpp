// A copy of a token for each of its pairs, for layers whose experts do not all see the same one.
#pragma once

#include "cuda/parts/gemm.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::portable {

// For the tokens of one pass. rows, ids and weights start at its first.
struct PairTokens {
  View x;           // e4m3, which is copied, or 16-bit, which is quantised with the expert's static scale
  int first_token;  // in x
  gpu::ScaleTable x_scales;
  StaticScale static_scale;
  View rows, ids, expert_map;
  View weights;  // optional: see MoeProblem::weight_on_input
  gpu::GroupRows out;
  bool weight_only;  // x is only multiplied by the weights, and out.data gets whole bf16 rows
};

void load_pair_tokens_kernel();
void write_pair_tokens(const PairTokens& pairs, const gpu::Placement& placement);

}  // namespace ng::portable
