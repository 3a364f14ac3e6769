// The plan for a decode step: one matrix-vector product for each (token, expert) pair.
#pragma once

#include <array>

#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

struct PairPlan {
  int up_stages = plan::kOpen;
  int down_stages = plan::kOpen;
  int groups = plan::kOpen;    // of sixteen output columns, that a down block owns
  int handover = plan::kOpen;  // stages still to load when an up block lets the down kernel start

  static constexpr std::string_view kName = "sm90-pairs";
  static constexpr auto fields() {
    using Field = plan::Field<PairPlan>;
    return std::array{Field{"up_stages", &PairPlan::up_stages, kMinStripStages, kMaxStripStages},
                      Field{"down_stages", &PairPlan::down_stages, kMinStripStages, kMaxStripStages},
                      Field{"groups", &PairPlan::groups, 1, kMaxColumnGroups},
                      Field{"handover", &PairPlan::handover, 0, 1024}};
  }
};

PairPlan complete(PairPlan plan, const MoeProblem& problem, const Device& device);

// The rule that keeps a complete plan from serving a problem, or null.
const char* obstacle(const PairPlan& plan, const MoeProblem& problem, const Device& device);

size_t workspace_bytes(const PairPlan& plan, const MoeProblem& problem);

}  // namespace ng::sm90
