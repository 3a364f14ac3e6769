// From a row of kKernels to its compiled function.
#pragma once

#include <cstddef>

#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {

// For the rows of one format and family. The files in instances/ define them, so a row that was not compiled
// fails to link.
template <WeightFormat kFormat, Family kFamily>
const void* compiled(size_t row);

const void* function_of(const Kernel& kernel);

// Each of its threads zeroes one counter of tickets.
const void* zero_tickets_function();

}  // namespace ng::sm90
