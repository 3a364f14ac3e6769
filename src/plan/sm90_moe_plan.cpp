#include "plan/sm90_moe_plan.hpp"

#include <limits>
#include <optional>

#include "plan/sm90_time.hpp"

namespace ng::sm90 {
namespace {

MoePlan plan_from(std::string_view text, const MoeProblem& problem, const Device& device) {
  const std::string_view name = plan::first_word(text);
  if (name == PairPlan::kName) return complete(plan::parse<PairPlan>(text), problem, device);
  if (name == ExpertPlan::kName) return complete(plan::parse<ExpertPlan>(text), problem, device);
  require(name == TilePlan::kName, "options.plan is \"", text, "\"; a plan for this GPU starts with ",
          PairPlan::kName, ", ", ExpertPlan::kName, " or ", TilePlan::kName);
  return complete(plan::parse<TilePlan>(text), problem, device);
}

const char* obstacle_to(const MoePlan& plan, const MoeProblem& problem, const Device& device) {
  return std::visit([&](const auto& kind) { return obstacle(kind, problem, device); }, plan);
}

std::string text_of(const MoePlan& plan) {
  return std::visit([](const auto& kind) { return plan::print(kind); }, plan);
}

// Whether drafts that all pick the same experts would take far longer as pairs. That outweighs a small gain
// on other routings.
bool has_pair_cliff(const MoeProblem& problem, const Device& device) {
  constexpr int kCliff = 2;
  const Costs drafts{.clumping = std::numeric_limits<double>::infinity()};
  return problem.tokens() > kCliff &&
         estimate_pair_time(problem, device, drafts) > kCliff * estimate_expert_time(problem, device, drafts);
}

// Nothing if that is the tile plan.
std::optional<MoePlan> fastest_in_decode(const MoeProblem& problem, const Device& device) {
  std::optional<MoePlan> best;
  double best_time = estimate_tile_time(problem, device);
  const auto consider = [&](auto open, double time) {
    if (time > best_time) return;
    const auto plan = complete(open, problem, device);
    if (obstacle(plan, problem, device) != nullptr) return;
    best = plan;
    best_time = time;
  };
  if (!has_pair_cliff(problem, device)) consider(PairPlan{}, estimate_pair_time(problem, device));
  consider(ExpertPlan{}, estimate_expert_time(problem, device));
  return best;
}

}  // namespace

MoePlan choose_plan(const MoeProblem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  if (text.empty() && problem.tokens() * problem.top_k() <= kMaxSortedPairs) {
    if (const auto plan = fastest_in_decode(problem, device)) return *plan;
  }
  const MoePlan plan =
      text.empty() ? complete(TilePlan{}, problem, device) : plan_from(text, problem, device);
  if (const char* rule = obstacle_to(plan, problem, device)) {
    fail(NG_INVALID_ARGUMENT, "options.plan comes to \"", text_of(plan),
         "\", which cannot serve this call: ", rule);
  }
  return plan;
}

std::vector<std::string> list_plans(const MoeProblem& problem, const Device& device) {
  std::vector<std::string> plans{text_of(choose_plan(problem, device))};
  const std::string in_passes =
      concat("sm90-tiles pass=", std::clamp<int64_t>(ceil_div(problem.tokens(), 3), 1, kMaxPassPairs));
  for (const char* text :
       {"sm90-pairs", "sm90-pairs up_stages=3 down_stages=3 strips=4", "sm90-experts", "sm90-tiles",
        "sm90-tiles tile_m=16 stages=5", "sm90-tiles tile_m=64 slab=2 ring=2 combine=2",
        "sm90-tiles tile_m=144 slab=1048576 combine=4", "sm90-tiles tile_m=128 slab=1048576 combine=4",
        "sm90-tiles tile_m=96", "sm90-tiles slab=5 run=3 combine_run=2 sorters=2 count_first=1",
        "sm90-tiles slab=1 ring=2 sparse_slab=2", "sm90-tiles slab=1 ring=1 stages=3 sorters=3",
        in_passes.c_str()}) {
    const MoePlan plan = plan_from(text, problem, device);
    if (obstacle_to(plan, problem, device) == nullptr) plan::add_once(plans, text_of(plan));
  }
  return plans;
}

size_t workspace_bytes(const MoePlan& plan, const MoeProblem& problem) {
  if (problem.tokens() == 0) return 0;
  return std::visit([&](const auto& kind) { return workspace_bytes(kind, problem); }, plan);
}

}  // namespace ng::sm90
