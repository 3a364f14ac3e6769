// The router: from tokens to logits, and from logits to each token's experts and weights.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "plan/router_plan.hpp"

namespace ng::gpu {

void load_router_kernels();
void run(const plan::RouterPlan& plan, const RouterProblem& problem, const Placement& placement);

void load_route_kernels();
void run(const RouteProblem& problem, const Placement& placement, void* workspace = nullptr);

}  // namespace ng::gpu
