#include "plan/sm90_moe_plan.hpp"

#include "plan/sm90_time.hpp"

namespace ng::sm90 {
namespace {

MoePlan plan_from(std::string_view text, const MoeProblem& problem, const Device& device) {
  const std::string_view name = plan::first_word(text);
  if (name == PairPlan::kName) return complete(plan::parse<PairPlan>(text), problem, device);
  require(name == TilePlan::kName, "options.plan is \"", text, "\"; a plan for this GPU starts with ",
          PairPlan::kName, " or ", TilePlan::kName);
  return complete(plan::parse<TilePlan>(text), problem, device);
}

const char* obstacle_to(const MoePlan& plan, const MoeProblem& problem, const Device& device) {
  return std::visit([&](const auto& kind) { return obstacle(kind, problem, device); }, plan);
}

std::string text_of(const MoePlan& plan) {
  return std::visit([](const auto& kind) { return plan::print(kind); }, plan);
}

}  // namespace

MoePlan choose_plan(const MoeProblem& problem, const Device& device) {
  std::string_view text = problem.options.plan;
  if (text.empty()) {
    const PairPlan pairs = complete(PairPlan{}, problem, device);
    if (obstacle(pairs, problem, device) == nullptr &&
        estimate_pair_time(problem, device) <= estimate_tile_time(problem, device))
      return pairs;
    text = TilePlan::kName;
  }
  const MoePlan plan = plan_from(text, problem, device);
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
       {"sm90-pairs", "sm90-pairs up_stages=3 down_stages=3 strips=4", "sm90-tiles",
        "sm90-tiles tile_m=16 stages=5", "sm90-tiles tile_m=64 slab=2 ring=2 combine=2",
        "sm90-tiles tile_m=144 slab=1048576 combine=4", "sm90-tiles tile_m=128 slab=1048576 combine=4",
        "sm90-tiles tile_m=96", "sm90-tiles slab=5 run=3", "sm90-tiles slab=1 ring=1 stages=3 sorters=3",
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
