// The plan for a decode step whose tokens may share experts: tiles of up to eight pairs by a few weight rows.
#pragma once

#include "plan/sm90_pair_plan.hpp"

namespace ng::sm90 {

struct ExpertPlan : StripKernels {
  int up_stages = plan::kOpen;
  int down_stages = plan::kOpen;
  int pdl_trigger = plan::kOpen;  // stages still to load when an up CTA lets the down kernel start

  static constexpr std::string_view kName = "sm90-experts";
  static constexpr auto fields() {
    using Field = plan::Field<ExpertPlan>;
    return std::array{Field{"up_stages", &ExpertPlan::up_stages, kMinStripStages, kMaxStripStages},
                      Field{"down_stages", &ExpertPlan::down_stages, kMinStripStages, kMaxStripStages},
                      Field{"pdl_trigger", &ExpertPlan::pdl_trigger, 0, 1024}};
  }
};

ExpertPlan complete(ExpertPlan plan, const MoeProblem& problem, const Device& device);

// The rule that keeps a complete plan from serving a problem, or null.
const char* obstacle(const ExpertPlan& plan, const MoeProblem& problem, const Device& device);

size_t workspace_bytes(const ExpertPlan& plan, const MoeProblem& problem);

}  // namespace ng::sm90
