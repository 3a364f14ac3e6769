// Arguments that several calls have in common.
#pragma once

#include <cstdint>

#include "api/tensor.hpp"

namespace ng::api {

// The two sides of a product. Neither may have a scale for each column.
Tensor read_activations(const ng_tensor* given, const char* name, int rank);
Tensor read_weights(const ng_tensor* given, const char* name, int rank);

// For an axis that a product sums over.
void require_depth(const Tensor& tensor, int64_t depth, const char* meaning);

// For the groups or experts of weights.
void require_group_count(const Tensor& weights, const char* noun);

// Rows are counted in 32 bits, over all groups.
void require_countable_rows(const Tensor& tensor);

const float* read_static_scale(const float* scale, const char* name);

// Goes by the block that the weights declare: a whole axis of length 128 does not count as 128.
InputScaling read_input_scaling(const Tensor& activations, const ng_tensor& weights,
                                const float* static_scale, const char* scale_name);

// One count for each group of `counted`.
Tensor read_counts(const ng_tensor* given, const Tensor& counted, const char* meaning);

ng_activation read_activation(int32_t activation);
float read_limit(float limit, const char* name);

}  // namespace ng::api
