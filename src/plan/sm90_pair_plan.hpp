// The plan for a decode step: one matrix-vector GEMM for each (token, expert) pair.
#pragma once

#include <array>

#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_kernels.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

// The rows of kKernels for a layer's two halves; null if its format has none.
struct StripKernels {
  const Kernel *up = nullptr, *down = nullptr;
};

StripKernels strip_kernels_for(const MoeProblem& problem);

// The rule that keeps every decode plan from serving a problem, or null.
const char* strip_obstacle(const StripKernels& kernels, const MoeProblem& problem);

struct PairPlan : StripKernels {
  int up_stages = plan::kOpen;
  int down_stages = plan::kOpen;
  int strips = plan::kOpen;       // of sixteen weight rows, that a down CTA owns
  int pdl_trigger = plan::kOpen;  // stages still to load when an up CTA lets the down kernel start

  [[nodiscard]] int down_ctas(const MoeProblem& problem) const {
    return ceil_div(problem.hidden(), strips * kStripRows);
  }

  static constexpr std::string_view kName = "sm90-pairs";
  static constexpr auto fields() {
    using Field = plan::Field<PairPlan>;
    return std::array{Field{"up_stages", &PairPlan::up_stages, kMinStripStages, kMaxStripStages},
                      Field{"down_stages", &PairPlan::down_stages, kMinStripStages, kMaxStripStages},
                      Field{"strips", &PairPlan::strips, 1, kMaxDownStrips, "groups"},
                      Field{"pdl_trigger", &PairPlan::pdl_trigger, 0, 1024, "handover"}};
  }
};

PairPlan complete(PairPlan plan, const MoeProblem& problem, const Device& device);

// The rule that keeps a complete plan from serving a problem, or null.
const char* obstacle(const PairPlan& plan, const MoeProblem& problem, const Device& device);

size_t workspace_bytes(const PairPlan& plan, const MoeProblem& problem);

}  // namespace ng::sm90
