// How Hopper runs an MoE layer: a printable value, chosen from the shapes and the device alone.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "plan/sm90_expert_plan.hpp"
#include "plan/sm90_pair_plan.hpp"
#include "plan/sm90_tile_plan.hpp"

namespace ng::sm90 {

using MoePlan = std::variant<PairPlan, ExpertPlan, TilePlan>;

// The plan that options.plan names, or else the fastest.
MoePlan choose_plan(const MoeProblem& problem, const Device& device);

// The chosen plan, then others that differ from it in kind.
std::vector<std::string> list_plans(const MoeProblem& problem, const Device& device);

size_t workspace_bytes(const MoePlan& plan, const MoeProblem& problem);

}  // namespace ng::sm90
