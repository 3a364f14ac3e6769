// The library's arithmetic in float64, written apart from it.
#pragma once

#include <vector>

#include "host_tensor.hpp"

namespace ng::test {

// Replaces the values with what e4m3 keeps of them, under a scale for each `width` or the static one.
void quantize_groups(std::vector<double>& values, size_t width, const float* static_scale);

// A row of activations as a product with these weights sees it.
std::vector<double> quantized_input(const HostTensor& input, int64_t group, int64_t row,
                                    const HostTensor& weights, const float* static_scale);

double dot(const HostTensor& matrix, int64_t group, int64_t row, const std::vector<double>& input);

// A limit of 0 is none. Of the extras, only those of the activation count.
double gated(int32_t activation, double limit, double gate, double up, const ng_expert_extras& extras = {});

// In L2.
double relative_error(const std::vector<double>& actual, const std::vector<double>& expected);

}  // namespace ng::test
