// GEMMs and layers on the portable kernels.
#pragma once

#include "plan/portable_workspace.hpp"

namespace ng::portable {

// Hopper needs only the weight-only ones.
void load_kernels(const Device& device, bool all = true);

void run(const GemmPlan& plan, const GemmProblem& problem, const Device& device, const Context& context);
void run(const LayerPlan& plan, const MaskedMoeProblem& problem, const Device& device,
         const Context& context);
void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context);

}  // namespace ng::portable
