// The router: from logits to each token's experts and weights.
#pragma once

#include "core/problem.hpp"

namespace ng::gpu {

void load_route_kernels();
void route(const RouteProblem& problem, Stream stream);

}  // namespace ng::gpu
