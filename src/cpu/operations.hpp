// The CPU back end's operations.
#pragma once

#include "core/problem.hpp"
#include "core/routing.hpp"
#include "core/rows.hpp"
#include "plan/cpu_plan.hpp"

namespace ng::cpu {

void run(const GemmProblem& problem, const plan::CpuPlan& plan, void* workspace);
void run(const MaskedMoeProblem& problem, const plan::CpuPlan& plan, void* workspace);
void run(const MoeProblem& problem, const plan::CpuPlan& plan, void* workspace);
void run(const QuantizeProblem& problem);
void run(const ActivationProblem& problem);
void run(const RouterProblem& problem, int max_threads);
void run(const RouteProblem& problem, int max_threads = 0);
void run(const SortProblem& problem);
void run(const ScatterProblem& problem);
void run(const GatherProblem& problem);

}  // namespace ng::cpu
