#include "plan/portable_plan.hpp"

#include <bit>
#include <cmath>

#include "plan/activations.hpp"
#include "plan/portable_workspace.hpp"

namespace ng::portable {
namespace {

using plan::choose;

constexpr size_t kMaxPartsBytes = 12 << 20;
constexpr int64_t kModestWorkspace = 500'000'000;
constexpr int kShortestPart = 4;  // blocks of K: a shorter part does not repay the second launch
constexpr int kUnknownRows = 64;  // a wider tile leaves too few stages for small groups to stream weights

// The rows that a tile should hold. A tile's width never changes a result, so hints may steer it.
double rows_to_hold(const GemmProblem& problem) {
  const auto most = static_cast<double>(problem.a.rows);
  if (!is_counted(problem.grouping)) return most;
  double rows = problem.options.expected_rows;
  if (rows == 0 && problem.grouping == Grouping::kCounts) return std::min<double>(most, kUnknownRows);
  if (rows == 0) rows = most / static_cast<double>(problem.b.groups);
  // Counts vary, and a group that overflows its tile loads its weights again.
  return std::min(rows + 3 * std::sqrt(rows), most);
}

// Splits K until every SM has a part. That changes a result, so no hint steers it.
int split_for(const GemmProblem& problem, bool gated, const Device& device) {
  if (problem.options.batch_invariant || is_empty(problem)) return 1;
  int64_t row_tiles = problem.a.groups * ceil_div(problem.a.rows, gated ? kMaxGatedWidth : kMaxWidth);
  if (problem.grouping == Grouping::kOffsets)
    row_tiles = std::max(row_tiles, std::min(problem.b.groups, problem.a.rows));
  const int64_t tiles = row_tiles * ceil_div(problem.b.rows, gated ? 2 * kColumns : kColumns);
  auto split =
      static_cast<int>(std::min<int64_t>({problem.options.sms_of(device.sms) / tiles,
                                          problem.b.cols / (kShortestPart * kScaleBlock), kMaxSplit}));
  while (split > 1 && parts_bytes(problem, gated, split) > kMaxPartsBytes) --split;
  return std::max(split, 1);
}

GemmPlan complete(GemmPlan plan, const GemmProblem& problem, const Device& device) {
  const double rows = std::clamp<double>(std::ceil(rows_to_hold(problem)), kRowStep, kMaxWidth);
  choose(plan.width, static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))));
  if (plan.stages == plan::kOpen) {
    plan.stages = kMaxStages;
    while (plan.stages > kMinStages && layout_for(problem, plan.width, plan.stages).end > device.shared_bytes)
      --plan.stages;
  }
  choose(plan.split, split_for(problem, false, device));
  return plan;
}

// The rule that keeps a complete plan from serving a product, or null.
const char* obstacle(const GemmPlan& plan, const GemmProblem& problem, bool gated, const Device& device) {
  if (!std::has_single_bit(static_cast<unsigned>(plan.width))) return "width must be 16, 32, 64 or 128";
  if (layout_for(problem, plan.width, plan.stages).end > device.shared_bytes)
    return "its stages must fit this GPU's shared memory";
  if (plan.split == 1) return nullptr;
  if (problem.options.batch_invariant) return "a split cannot be batch_invariant";
  if (plan.split > ceil_div(problem.b.cols, kScaleBlock)) return "a split needs a block of K for each part";
  return parts_bytes(problem, gated, plan.split) > kMaxPartsBytes ? "a split's sums must fit 12 MB" : nullptr;
}

template <class Plan>
struct Choice {
  Plan plan;
  const char* obstacle;
};

Choice<GemmPlan> settle(const GemmPlan& forced, const GemmProblem& problem, const Device& device) {
  const GemmPlan plan = complete(forced, problem, device);
  return {plan, obstacle(plan, problem, false, device)};
}

Choice<LayerPlan> settle(const LayerPlan& forced, const PassProducts& products, const Device& device) {
  const GemmPlan down = complete(forced.down(), products.down, device);
  LayerPlan plan{down.width, down.stages, forced.up_split, down.split};
  choose(plan.up_split, split_for(products.up, true, device));
  const char* rule = obstacle(down, products.down, false, device);
  return {plan, rule != nullptr ? rule : obstacle(plan.up(), products.up, true, device)};
}

Choice<LayerPlan> settle(const LayerPlan& forced, const MaskedMoeProblem& problem, const Device& device) {
  return settle(forced, PassProducts{plan::up_product(problem), plan::down_product(problem, nullptr)},
                device);
}

// Takes the tokens in as few passes as the workspace allows, unless the plan asks for more.
Choice<MoePlan> settle(const MoePlan& forced, const MoeProblem& problem, const Device& device) {
  const int64_t tokens = std::max<int64_t>(problem.tokens(), 1);
  const int64_t limit = std::min(problem.workspace_limit(), kModestWorkspace);
  const int64_t in_all = problem.options.expected_rows > 0
                             ? problem.options.expected_rows
                             : ceil_div(tokens * problem.top_k(), problem.global_experts());
  int64_t most = std::min(tokens, forced.pass_tokens == plan::kOpen ? tokens : forced.pass_tokens);
  most = std::clamp<int64_t>(limit / bytes_of(NG_BFLOAT16, int64_t{problem.top_k()} * problem.hidden()), 1,
                             std::min<int64_t>(most, kMaxPassTokens));
  while (true) {
    const auto pass = static_cast<int>(ceil_div(tokens, ceil_div(tokens, most)));
    PassProducts products = pass_products(problem, pass);
    products.down.options.expected_rows =
        static_cast<int>(std::min<int64_t>(ceil_div(in_all * pass, tokens), pass));
    const auto [layer, rule] = settle(LayerPlan(forced), products, device);
    const MoePlan plan{layer, pass};
    if (rule != nullptr || static_cast<int64_t>(workspace_bytes(plan, problem)) <= limit) return {plan, rule};
    if (pass == 1) return {plan, "one token must fit the workspace limit"};
    most = int64_t{pass} * 7 / 8;
  }
}

template <class Plan, class Problem>
Plan choose_for(const Problem& problem, const Device& device) {
  const std::string_view text = problem.options.plan;
  require(text.empty() || plan::first_word(text) == Plan::kName, "options.plan is \"", text,
          "\"; a plan for this call and GPU starts with ", Plan::kName);
  const auto [plan, rule] = settle(plan::parse<Plan>(text), problem, device);
  if (rule != nullptr) {
    fail(NG_INVALID_ARGUMENT, "options.plan comes to \"", plan::print(plan),
         "\", which cannot serve this call: ", rule);
  }
  return plan;
}

template <class Plan, class Problem>
std::vector<std::string> list_for(const Problem& problem, const Device& device,
                                  std::initializer_list<std::string> kinds) {
  std::vector<std::string> plans{plan::print(choose_for<Plan>(problem, device))};
  for (const std::string& kind : kinds) {
    const auto [plan, rule] = settle(plan::parse<Plan>(concat(Plan::kName, ' ', kind)), problem, device);
    const std::string text = plan::print(plan);
    if (rule == nullptr && std::find(plans.begin(), plans.end(), text) == plans.end()) plans.push_back(text);
  }
  return plans;
}

}  // namespace

GemmPlan choose_plan(const GemmProblem& problem, const Device& device) {
  return choose_for<GemmPlan>(problem, device);
}

LayerPlan choose_plan(const MaskedMoeProblem& problem, const Device& device) {
  return choose_for<LayerPlan>(problem, device);
}

MoePlan choose_plan(const MoeProblem& problem, const Device& device) {
  return choose_for<MoePlan>(problem, device);
}

std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device) {
  return list_for<GemmPlan>(
      problem, device,
      {"width=16 split=1", "width=32 split=3", "width=64 split=1", "width=128 split=1", "width=128 split=2"});
}

std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device) {
  return list_for<LayerPlan>(problem, device,
                             {"width=16", "width=32 up_split=3", "width=64 up_split=2 down_split=2",
                              "width=128 up_split=1 down_split=1"});
}

std::vector<std::string> list_plans(const MoeProblem& problem, const Device& device) {
  return list_for<MoePlan>(
      problem, device,
      {"width=16", "width=32 up_split=3", "width=64 up_split=2 down_split=2",
       "width=128 up_split=1 down_split=1",
       concat("pass=", std::clamp<int64_t>(ceil_div(problem.tokens(), 3), 1, kMaxPassTokens))});
}

}  // namespace ng::portable
