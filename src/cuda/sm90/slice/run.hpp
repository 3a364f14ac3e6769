// What the back end calls to run a GEMM by sm90-slices.
#pragma once

#include "plan/sm90_slice_plan.hpp"

namespace ng::sm90 {

void load_slice_kernels(const Device& device);
void run(const SlicePlan& plan, const GemmProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
