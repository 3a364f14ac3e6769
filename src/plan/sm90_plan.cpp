#include "plan/sm90_plan.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/error.hpp"

namespace ng::sm90 {
namespace {

constexpr std::string_view kPlanName = "sm90";
constexpr int kOpen = -1;               // a field that is still to be chosen
constexpr int kMaxPassPairs = 1 << 22;  // keeps tickets, and pair x top_k, within 31 bits

struct Field {
  std::string_view name;
  int MoePlan::*member;
  int least, most;
};

constexpr std::array kFields{
    Field{"pass", &MoePlan::pass_tokens, 1, kMaxPassPairs},
    Field{"width", &MoePlan::width, kRowStep, kMaxWidth},
    Field{"stages", &MoePlan::stages, 2, kMaxStages},
    Field{"splits", &MoePlan::splits, 1, kMaxSplits},
    Field{"slab", &MoePlan::slab, 1, 1 << 20},
    Field{"ring", &MoePlan::ring, 1, 1 << 20},
    Field{"delay", &MoePlan::delay, 0, 1 << 20},
    Field{"units", &MoePlan::units, 1, kMaxUnitsPerWarp},
    Field{"lookahead", &MoePlan::lookahead, 0, 16},
    Field{"sorters", &MoePlan::sort_blocks, 1, 256},
    Field{"prefetch", &MoePlan::prefetch, 0, 4096},
    Field{"flags", &MoePlan::flags, 0, 1 << 20},
};

MoePlan open_plan() {
  MoePlan plan;
  for (const Field& field : kFields) plan.*field.member = kOpen;
  return plan;
}

std::string print(const MoePlan& plan) {
  std::string text(kPlanName);
  for (const Field& field : kFields) text += concat(' ', field.name, '=', plan.*field.member);
  return text;
}

MoePlan parse(std::string_view text) {
  MoePlan plan = open_plan();
  if (text.empty()) return plan;
  std::string_view rest = text;
  const auto next_word = [&rest] {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    return word;
  };
  require(next_word() == kPlanName, "options.plan is \"", text, "\"; a plan for this GPU starts with \"", kPlanName, '"');
  while (!rest.empty()) {
    const std::string_view word = next_word();
    const std::string_view name = word.substr(0, word.find('='));
    const auto* field = std::find_if(kFields.begin(), kFields.end(), [&](const Field& f) { return f.name == name; });
    require(field != kFields.end() && name != word, "options.plan is \"", text, "\"; \"", word, "\" is no field=value");
    int& value = plan.*field->member;
    const auto parsed = std::from_chars(word.data() + name.size() + 1, word.data() + word.size(), value);
    require(parsed.ptr == word.data() + word.size() && value >= field->least && value <= field->most,
            "options.plan has ", word, "; it must be from ", field->least, " to ", field->most);
  }
  return plan;
}

int up_columns(const MoeProblem& problem) { return ceil_div(problem.intermediate(), kScaleBlock); }
int up_k_blocks(const MoeProblem& problem) { return ceil_div(problem.hidden(), kScaleBlock); }
int down_columns(const MoeProblem& problem) { return ceil_div(problem.hidden(), kTileColumns); }

// What uniform routing would give. The kernel follows the real routing, so this only steers speed.
struct Load {
  double rows;     // per expert
  double experts;  // that have any
};

Load expected_load(const MoeProblem& problem, int tokens) {
  const double ids = problem.expert_map.present() ? static_cast<double>(problem.expert_map.cols) : problem.experts();
  const int hint = problem.options.expected_rows;
  if (hint > 0) {
    const double rows = hint * static_cast<double>(tokens) / static_cast<double>(std::max<int64_t>(problem.tokens(), 1));
    return {rows, problem.experts() * (1 - std::exp(-rows))};
  }
  const double chance = std::min(1.0, problem.top_k() / ids);
  return {tokens * chance, problem.experts() * (1 - std::pow(1 - chance, tokens))};
}

int choose_splits(const MoeProblem& problem, const Load& load, int blocks) {
  if (problem.options.batch_invariant || load.rows > kSplitWidth / 2.0) return 1;
  const double tiles = std::max(1.0, load.experts * up_columns(problem));
  return std::clamp(static_cast<int>(blocks / tiles), 1, std::clamp(up_k_blocks(problem) / 4, 1, kMaxSplits));
}

// Chooses the open fields for passes of plan.pass_tokens.
MoePlan fill(MoePlan plan, const MoeProblem& problem, const Device& device) {
  const auto choose = [](int& field, int value) { field = field == kOpen ? value : field; };
  const int tokens = plan.pass_tokens;
  const int pairs = tokens * problem.top_k();
  const int blocks = blocks_for(problem, device);
  const Load load = expected_load(problem, tokens);

  choose(plan.splits, plan.width > kSplitWidth ? 1 : choose_splits(problem, load, blocks));
  plan.splits = std::min(plan.splits, up_k_blocks(problem));
  // Wide enough for an expert that every token picks.
  choose(plan.width, plan.splits > 1 ? kSplitWidth : std::min(round_up(tokens, kRowStep), kMaxWidth));
  int stages = tokens <= 4 ? kMaxStages : 4;
  while (stages > 2 && shared_bytes(plan.width, stages, problem.experts()) > device.shared_bytes) --stages;
  choose(plan.stages, stages);

  const int64_t column_bytes = int64_t{pairs} * kPartialBytes;
  choose(plan.slab, static_cast<int>(std::max<int64_t>(device.l2_bytes / 6 / column_bytes, 1)));
  plan.slab = std::min(plan.slab, down_columns(problem));
  choose(plan.ring, 4);
  plan.ring = std::min(plan.ring, ceil_div(down_columns(problem), plan.slab));
  choose(plan.delay, 2 * blocks);
  choose(plan.units, std::clamp(ceil_div(tokens * plan.slab, kMathWarps * blocks), 1, kMaxUnitsPerWarp));
  choose(plan.lookahead, 1);
  choose(plan.sort_blocks, std::min(blocks, 32));
  choose(plan.prefetch, pairs <= 8192 ? 3 * blocks : 0);
  choose(plan.flags, 1);
  return plan;
}

// Takes the tokens in as few passes as the workspace allows, unless the plan says how many.
MoePlan complete(const MoePlan& forced, const MoeProblem& problem, const Device& device) {
  const int64_t tokens = std::max<int64_t>(problem.tokens(), 1);
  int64_t most = std::min<int64_t>(tokens, kMaxPassPairs / problem.top_k());
  if (forced.pass_tokens != kOpen) most = std::min<int64_t>(most, forced.pass_tokens);
  while (true) {
    MoePlan plan = forced;
    plan.pass_tokens = static_cast<int>(ceil_div(tokens, ceil_div(tokens, most)));
    plan = fill(plan, problem, device);
    if (most == 1 || static_cast<int64_t>(workspace_for(problem, plan).bytes) <= problem.workspace_limit()) return plan;
    most = int64_t{plan.pass_tokens} * 7 / 8 + (plan.pass_tokens == 1 ? 1 : 0);
  }
}

// Why a plan cannot serve a problem, or null.
const char* obstacle(const MoePlan& plan, const MoeProblem& problem, const Device& device) {
  if (plan.width % kRowStep != 0) return "width must be a multiple of 16";
  if (plan.splits > 1 && plan.width != kSplitWidth) return "splits above 1 need width=16";
  if (plan.splits > 1 && problem.options.batch_invariant) return "batch_invariant needs splits=1";
  if (shared_bytes(plan.width, plan.stages, problem.experts()) > device.shared_bytes) {
    return "its stages must fit this GPU's shared memory";
  }
  if (static_cast<int64_t>(workspace_for(problem, plan).bytes) > problem.workspace_limit()) {
    return "one token must fit the workspace limit";
  }
  return nullptr;
}

}  // namespace

int blocks_for(const MoeProblem& problem, const Device& device) {
  return problem.options.max_sms > 0 ? std::min(problem.options.max_sms, device.sms) : device.sms;
}

MoePlan choose_moe_plan(const MoeProblem& problem, const Device& device) {
  const MoePlan plan = complete(parse(problem.options.plan), problem, device);
  if (const char* rule = obstacle(plan, problem, device)) {
    fail(NG_INVALID_ARGUMENT, "options.plan comes to \"", print(plan), "\"; ", rule);
  }
  return plan;
}

std::vector<std::string> list_moe_plans(const MoeProblem& problem, const Device& device) {
  std::vector<std::string> plans{print(choose_moe_plan(problem, device))};
  const std::string in_passes = concat("sm90 pass=", std::clamp<int64_t>(ceil_div(problem.tokens(), 3), 1, kMaxPassPairs));
  for (const char* text : {"sm90 width=16 splits=1", "sm90 splits=2", "sm90 splits=8", "sm90 width=64 units=2",
                           "sm90 width=128 slab=2 ring=2", "sm90 width=144 slab=1048576 units=4",
                           "sm90 slab=1 ring=1 stages=2 sorters=1 prefetch=0", in_passes.c_str()}) {
    const MoePlan plan = complete(parse(text), problem, device);
    if (obstacle(plan, problem, device) != nullptr) continue;
    if (std::find(plans.begin(), plans.end(), print(plan)) == plans.end()) plans.push_back(print(plan));
  }
  return plans;
}

MoeSchedule schedule_for(const MoeProblem& problem, const MoePlan& plan, int tokens) {
  const int units = plan.units * kMathWarps;
  return {.tokens = tokens,
          .experts = problem.experts(),
          .width = plan.width,
          .up_columns = up_columns(problem),
          .up_k_blocks = up_k_blocks(problem),
          .splits = plan.splits,
          .down_columns = down_columns(problem),
          .down_k_blocks = up_columns(problem),
          .slab_columns = plan.slab,
          .slabs = ceil_div(down_columns(problem), plan.slab),
          .ring = plan.ring,
          .combine_delay = plan.delay,
          .combine_units = units,
          .slab_combines = static_cast<int>(ceil_div(int64_t{tokens} * plan.slab, units))};
}

Workspace workspace_for(const MoeProblem& problem, const MoePlan& plan) {
  const MoeSchedule schedule = schedule_for(problem, plan, plan.pass_tokens);
  const int64_t tokens = plan.pass_tokens;
  const int64_t pairs = tokens * problem.top_k();
  const int64_t most_row_tiles = std::min(pairs, pairs / plan.width + problem.experts());
  const int64_t split_tiles = plan.splits > 1 ? most_row_tiles * schedule.up_columns : 0;

  Workspace workspace;
  size_t end = 0;
  const auto take = [&end](int64_t bytes) {
    return std::exchange(end, end + static_cast<size_t>(round_up(bytes, Workspace::kAlignment)));
  };
  workspace.counter_count = schedule.split_counter(static_cast<int>(std::min<int64_t>(split_tiles, 1 << 30)));
  workspace.counters = take(int64_t{workspace.counter_count} * 4);
  workspace.expert_table = take(int64_t{problem.experts() + 1} * 8);
  workspace.sorted_pairs = take(pairs * 4);
  workspace.pair_weights = take(pairs * 4);
  workspace.tokens = take(tokens * schedule.up_k_blocks * kScaleBlock);
  workspace.token_scales = take(tokens * round_up(schedule.up_k_blocks, kScaleBatch) * 4);
  workspace.hidden = take(pairs * schedule.down_k_blocks * kScaleBlock);
  workspace.hidden_scales = take(pairs * round_up(schedule.down_k_blocks, kScaleBatch) * 4);
  workspace.split_sums = take(split_tiles * (plan.splits - 1) * kSplitSumBytes);
  workspace.partials = take(std::min(plan.ring * plan.slab, schedule.down_columns) * pairs * kPartialBytes);
  workspace.bytes = end + Workspace::kAlignment;
  return workspace;
}

}  // namespace ng::sm90
