// Loading and launching the GEMV kernels.
#pragma once

#include "plan/sm90_gemv_plan.hpp"

namespace ng::sm90 {

void load_gemv_kernels();
void run(const GemvPlan& plan, const GemmProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
