// Products and the masked layer on Hopper.
#pragma once

#include "plan/sm90_gemm_plan.hpp"

namespace ng::sm90 {

void load_gemm_kernels(const Device& device);

// For Device::clusters. The kernels must be loaded.
std::array<int, kMaxCluster + 1> count_clusters(const Device& device);

void run(const GemmPlan& plan, const GemmProblem& problem, const Device& device, const Context& context);
void run(const GemmPlan& plan, const MaskedMoeProblem& problem, const Device& device, const Context& context);

}  // namespace ng::sm90
