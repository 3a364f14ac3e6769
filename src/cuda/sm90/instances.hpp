// From a row of kKernels to its compiled function.
#pragma once

#include <cstddef>

#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {

// A row for decode has a function for each of the two decode plans.
struct Functions {
  const void* main = nullptr;
  const void* by_expert = nullptr;
};

// For the rows of one kind and family. The files in instances/ define them, so a row that was not compiled
// fails to link.
template <WeightFormat kFormat, MmaType kMma, Family kFamily>
Functions compiled(size_t row);

const Functions& functions_of(const Kernel& kernel);

}  // namespace ng::sm90
