// How Hopper runs an MoE layer: a printable value, chosen from the shapes and the device alone.
#pragma once

#include <string>
#include <vector>

#include "core/problem.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

struct Device {
  int sms = 0;
  int shared_bytes = 0;  // that one block may have
  int l2_bytes = 0;
};

// Printed as "sm90 width=16 stages=4 ...". A forced plan may name only some fields; the rest are chosen to suit.
struct MoePlan {
  int pass_tokens = 0;  // tokens taken at a time, which bounds the workspace
  int width = 0;        // the most rows in a tile
  int stages = 0;
  int splits = 0;        // shares of K in an up tile
  int slab = 0;          // down tiles across a column slab
  int ring = 0;          // slabs of expert outputs that exist at once
  int delay = 0;         // tickets by which a combine trails its slab
  int units = 0;         // combine units for each warp and ticket
  int lookahead = 0;     // blocks of K left when a block draws its next ticket
  int sort_blocks = 0;   // blocks that sort, and prefetch
  int prefetch = 0;      // stages of weights that the sorting blocks pull into L2
  int flags = 0;

  bool operator==(const MoePlan&) const = default;
};

// Byte offsets from the workspace's first kAlignment boundary.
struct Workspace {
  static constexpr int kAlignment = 256;

  size_t counters = 0, expert_table = 0, sorted_pairs = 0, pair_weights = 0;
  size_t tokens = 0, token_scales = 0, hidden = 0, hidden_scales = 0, split_sums = 0, partials = 0;
  size_t bytes = 0;  // with room to reach that boundary
  int counter_count = 0;
};

// The plan that options.plan names, or else the fastest.
MoePlan choose_moe_plan(const MoeProblem& problem, const Device& device);

// The chosen plan, then others that differ from it in kind.
std::vector<std::string> list_moe_plans(const MoeProblem& problem, const Device& device);

int blocks_for(const MoeProblem& problem, const Device& device);
MoeSchedule schedule_for(const MoeProblem& problem, const MoePlan& plan, int tokens);
Workspace workspace_for(const MoeProblem& problem, const MoePlan& plan);

}  // namespace ng::sm90
