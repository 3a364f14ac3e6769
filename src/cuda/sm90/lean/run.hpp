// Hopper's kernel for small GEMMs. It needs no workspace.
#pragma once

#include "plan/sm90_lean_plan.hpp"

namespace ng::sm90 {

void load_lean_kernels(const Device& device);
void run(const LeanPlan& plan, const GemmProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
