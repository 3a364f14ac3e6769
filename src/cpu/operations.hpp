// The CPU back end's operations.
#pragma once

#include "core/problem.hpp"
#include "core/rows.hpp"
#include "plan/cpu_plan.hpp"

namespace ng::cpu {

void gemm(const GemmProblem& problem, const plan::CpuPlan& plan, void* workspace);
void masked_moe(const MaskedMoeProblem& problem, const plan::CpuPlan& plan, void* workspace);
void moe(const MoeProblem& problem, const plan::CpuPlan& plan, void* workspace);
void quantize(const QuantizeProblem& problem);
void act_and_mul(const ActivationProblem& problem);
void route(const RouteProblem& problem);
void sort_pairs(const SortProblem& problem);
void scatter_rows(const ScatterProblem& problem);
void gather_rows(const GatherProblem& problem);

}  // namespace ng::cpu
