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
constexpr int kShortestPart = 4;  // K tiles: a shorter part does not repay the second launch
constexpr int kUnknownRows = 64;  // a taller tile leaves too few stages for small groups to stream weights

// The rows that a tile should hold. A tile's height never changes a result, so hints may steer it.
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
int split_for(const GemmProblem& problem, int channels, const Device& device) {
  if (problem.options.batch_invariant || is_empty(problem)) return 1;
  int64_t m_tiles = problem.a.groups * ceil_div(problem.a.rows, channels > 0 ? kMaxGatedTileM : kMaxTileM);
  if (problem.grouping == Grouping::kOffsets)
    m_tiles = std::max(m_tiles, std::min(problem.b.groups, problem.a.rows));
  const int64_t tiles = m_tiles * ceil_div(channels > 0 ? channels : problem.b.rows, kTileN);
  auto split_k = static_cast<int>(std::min<int64_t>(
      {problem.options.sms_of(device.sms) / tiles, problem.b.cols / (kShortestPart * kTileK), kMaxSplitK}));
  while (split_k > 1 && parts_bytes(problem, channels, split_k) > kMaxPartsBytes) --split_k;
  return std::max(split_k, 1);
}

GemmPlan complete(GemmPlan plan, const GemmProblem& problem, const Device& device) {
  const double rows = std::clamp<double>(std::ceil(rows_to_hold(problem)), kStepM, kMaxTileM);
  if (plan.tile_m == plan::kOpen) {
    plan.tile_m = static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
    // Sixteen-bit tokens can leave no room for a second stage.
    while (plan.tile_m > kStepM && layout_for(problem, plan.tile_m, kMinStages).end > device.shared_bytes)
      plan.tile_m /= 2;
  }
  if (plan.stages == plan::kOpen) {
    plan.stages = kMaxStages;
    while (plan.stages > kMinStages &&
           layout_for(problem, plan.tile_m, plan.stages).end > device.shared_bytes)
      --plan.stages;
  }
  choose(plan.split_k, split_for(problem, 0, device));
  return plan;
}

// The rule that keeps a complete plan from serving a GEMM, or null.
const char* obstacle(const GemmPlan& plan, const GemmProblem& problem, int channels, const Device& device) {
  if (std::ranges::count(kKernels, kind_for(problem)) == 0)
    return "no portable kernel takes this weight format";
  if (!std::has_single_bit(static_cast<unsigned>(plan.tile_m))) return "tile_m must be 16, 32, 64 or 128";
  if (layout_for(problem, plan.tile_m, plan.stages).end > device.shared_bytes)
    return "its stages must fit this GPU's shared memory";
  if (plan.split_k == 1) return nullptr;
  if (problem.options.batch_invariant) return "split-K cannot be batch_invariant";
  if (plan.split_k > ceil_div(problem.b.cols, kTileK)) return "split-K needs a K tile for each part";
  return parts_bytes(problem, channels, plan.split_k) > kMaxPartsBytes
             ? "the parts of a split K must fit 12 MB"
             : nullptr;
}

template <class Plan>
struct Choice {
  Plan plan;
  const char* obstacle;
};

Choice<GemmPlan> settle(const GemmPlan& forced, const GemmProblem& problem, const Device& device) {
  const GemmPlan plan = complete(forced, problem, device);
  return {plan, obstacle(plan, problem, 0, device)};
}

Choice<LayerPlan> settle(const LayerPlan& forced, const PassGemms& gemms, const Device& device) {
  const GemmPlan down = complete(forced.down(), gemms.down, device);
  const auto channels = static_cast<int>(gemms.down.b.cols);
  LayerPlan plan{down.tile_m, down.stages, forced.up_split_k, down.split_k};
  choose(plan.up_split_k, split_for(gemms.up, channels, device));
  const char* rule = obstacle(down, gemms.down, 0, device);
  return {plan, rule != nullptr ? rule : obstacle(plan.up(), gemms.up, channels, device)};
}

Choice<LayerPlan> settle(const LayerPlan& forced, const MaskedMoeProblem& problem, const Device& device) {
  return settle(forced, PassGemms{plan::up_gemm(problem), plan::down_gemm(problem, nullptr)}, device);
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
    const int pass = even_part(tokens, most);
    PassGemms gemms = pass_gemms(problem, pass);
    gemms.down.options.expected_rows =
        static_cast<int>(std::min<int64_t>(ceil_div(in_all * pass, tokens), pass));
    const auto [layer, rule] = settle(LayerPlan(forced), gemms, device);
    const MoePlan plan{layer, pass};
    if (rule != nullptr || static_cast<int64_t>(workspace_bytes(plan, problem)) <= limit) return {plan, rule};
    if (pass == 1) return {plan, "one token must fit the workspace limit"};
    most = int64_t{pass} * 7 / 8;
  }
}

template <class Plan, class Problem>
Plan choose_for(const Problem& problem, const Device& device) {
  const auto [plan, rule] = settle(plan::parse_forced<Plan>(problem.options.plan), problem, device);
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
    if (rule == nullptr) plan::add_once(plans, plan::print(plan));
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
  return list_for<GemmPlan>(problem, device,
                            {"tile_m=16 split_k=1", "tile_m=32 split_k=3", "tile_m=64 split_k=1",
                             "tile_m=128 split_k=1", "tile_m=128 split_k=2"});
}

std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device) {
  return list_for<LayerPlan>(problem, device,
                             {"tile_m=16", "tile_m=32 up_split_k=3", "tile_m=64 up_split_k=2 down_split_k=2",
                              "tile_m=128 up_split_k=1 down_split_k=1"});
}

std::vector<std::string> list_plans(const MoeProblem& problem, const Device& device) {
  return list_for<MoePlan>(
      problem, device,
      {"tile_m=16", "tile_m=32 up_split_k=3", "tile_m=64 up_split_k=2 down_split_k=2",
       "tile_m=128 up_split_k=1 down_split_k=1",
       concat("pass=", std::clamp<int64_t>(ceil_div(problem.tokens(), 3), 1, kMaxPassTokens))});
}

}  // namespace ng::portable
