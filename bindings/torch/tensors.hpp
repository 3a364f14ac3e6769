// Between torch's tensors and the C ABI's.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "narrowgauge.h"

namespace ng::binding {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Block = std::array<int64_t, 2>;

int32_t device_of(const char* name, const Tensor& tensor);
std::string device_name(int32_t device);
std::string dtype_name(const Tensor& tensor);
std::string shape_text(const ng_tensor& tensor);

// Refuses a tensor that is not strided, or whose storage does not hold all its elements.
void require_memory(const char* name, const Tensor& tensor);

// Without scales. A dtype that torch lacks must be declared.
ng_tensor view_of(const char* name, const Tensor& tensor, std::optional<ng_format> dtype = std::nullopt);
// The C ABI has no bool, and reads flags as int8.
ng_tensor view_of_bools(const char* name, const Tensor& tensor);

// Layouts without data. contiguous_like keeps the scales.
ng_tensor contiguous(int32_t dtype, std::initializer_list<int64_t> shape);
ng_tensor contiguous_like(ng_tensor tensor);
ng_tensor result_like(const ng_tensor& shape, int32_t dtype);
ng_tensor scale_layout(ng_tensor data, Block block, ng_format dtype);

// An uninitialised tensor from torch's allocator, at which `layout` then points.
Tensor allocate(ng_tensor& layout, int32_t device);

// A contiguous tensor in another shape. The dispatcher's `view` would cost a few microseconds.
Tensor reinterpret(const Tensor& tensor, std::span<const int64_t> shape);

void copy(const Tensor& from, const Tensor& to);

}  // namespace ng::binding
