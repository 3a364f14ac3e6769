// The router: from logits to each token's experts and weights.
#pragma once

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void load_route_kernels();
void run(const RouteProblem& problem, const Placement& placement, void* workspace);

}  // namespace ng::gpu
