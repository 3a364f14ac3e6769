// An MoE layer on Hopper: two kernels for each pass over the tokens.
#pragma once

#include "plan/sm90_plan.hpp"

namespace ng::sm90 {

void load_moe_kernels(const Device& device);
void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
