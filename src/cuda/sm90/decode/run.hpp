// Launching the kernels of a layer in decode.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "plan/sm90_expert_plan.hpp"
#include "plan/sm90_pair_plan.hpp"

namespace ng::sm90 {

void run_plan(const PairPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace);
void run_plan(const ExpertPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace);

}  // namespace ng::sm90
