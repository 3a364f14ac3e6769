// Contiguous stand-ins for activations and outputs that the kernels cannot address. Weights get none.
#pragma once

#include <cstdint>

#include "narrowgauge.h"
#include "runtime.hpp"

namespace ng::binding {

bool has_contiguous_rows(const ng_tensor& tensor);

// Whether a matrix's rows are contiguous and start on 16-byte boundaries.
bool has_aligned_rows(const ng_tensor& tensor);

// Allocates memory for `layout` and points it there.
Tensor materialize(ng_tensor& layout, int32_t device);

void copy(const Tensor& from, const Tensor& to);

// The C ABI sees only the stand-ins, so it cannot tell how the caller's tensors overlap. These two can.
void require_distinct_elements(const ng_tensor& out);
void require_apart(const ng_tensor& out, const char* name, const ng_tensor& input, bool may_be_same);

}  // namespace ng::binding
