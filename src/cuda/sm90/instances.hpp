// From a row of kKernels to its compiled function.
#pragma once

#include <cstddef>

#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {

// For the rows of one kind and family. The files in instances/ define them, so a row that was not compiled
// fails to link.
template <WeightFormat kFormat, MmaType kMma, Family kFamily>
const void* compiled(size_t row);

const void* function_of(const Kernel& kernel);

}  // namespace ng::sm90
