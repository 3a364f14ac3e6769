// The arguments that the MoE layers and the block have in common.
#pragma once

#include "api/reader.hpp"

namespace ng::api {

ng_expert_extras read_extras(const ng_expert_extras* given);
Experts read_experts(const ng_experts& args, const ng_expert_extras& extras, Reader& read, const Tensor& x);

// `tokens` is the shape that x must have.
Tensor read_out(const ng_tensor* given, Reader& read, const Tensor& x, const Shape& tokens);

}  // namespace ng::api
