// GEMMs and layers on Hopper.
#pragma once

#include "plan/sm90_convert_plan.hpp"
#include "plan/sm90_gemm_plan.hpp"
#include "plan/sm90_moe_plan.hpp"

namespace ng::sm90 {

// Also fills in device.clusters.
void load_kernels(Device& device);

void run(const GemmPlan& chosen, const GemmProblem& problem, const Device& device, const Context& context);
void run(const ConvertPlan& plan, const GemmProblem& given, const Device& device, const Context& context);
void run(const GemmPlan& plan, const MaskedMoeProblem& problem, const Device& device, const Context& context);
void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
