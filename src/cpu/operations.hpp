// The CPU back end's operations.
#pragma once

#include "core/problem.hpp"
#include "plan/cpu_plan.hpp"

namespace ng::cpu {

void moe(const MoeProblem& problem, const plan::CpuMoePlan& plan, void* workspace);
void quantize(const QuantizeProblem& problem);
void route(const RouteProblem& problem);

}  // namespace ng::cpu
