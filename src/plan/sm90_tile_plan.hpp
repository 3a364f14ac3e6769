// The plan for any batch: the pairs are sorted by expert, and one kernel works through a queue of tiles.
#pragma once

#include <array>
#include <optional>

#include "plan/moe_schedule.hpp"
#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_kernels.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

inline constexpr int kMaxPassPairs = 1 << 22;  // keeps tickets within 31 bits

struct TilePlan {
  int pass_tokens = plan::kOpen;  // taken at a time, which bounds the workspace
  int tile_m = plan::kOpen;       // at most
  int stages = plan::kOpen;
  int slab = plan::kOpen;            // N tiles across a slab of down
  int run = plan::kOpen;             // N tiles in a down ticket
  int ring = plan::kOpen;            // slabs of expert outputs that exist at once
  int sparse_slab = plan::kOpen;     // N tiles across a slab where few pairs turn out to be live, or 0
  int delay = plan::kOpen;           // tickets by which a combine trails its slab
  int spread = plan::kOpen;          // down tickets that a slab's combines are mixed into
  int combine_stages = plan::kOpen;  // for each N tile of a ticket
  int combine_run = plan::kOpen;     // N tiles in a combine ticket
  int lookahead = plan::kOpen;       // stages still to load when a CTA draws its next ticket
  int fetch = plan::kOpen;           // bytes of a weight row that L2 fetches at once
  int burst = plan::kOpen;           // stages that are loaded together
  int prefetch = plan::kOpen;        // MB of the first experts' weights that may be asked of L2 ahead
  int sort_ctas = plan::kOpen;
  int count_first = plan::kOpen;  // whether a kernel counts the pairs before they are sorted
  int in_l2 = plan::kOpen;  // whether the expert outputs are meant to stay in L2 until they are combined

  const Kernel* kernel = nullptr;

  static constexpr std::string_view kName = "sm90-tiles";
  static constexpr auto fields() {
    using Field = plan::Field<TilePlan>;
    constexpr int kMany = 1 << 20;
    return std::array{Field{"pass", &TilePlan::pass_tokens, 1, kMaxPassPairs},
                      Field{"tile_m", &TilePlan::tile_m, kStepM, kMaxTileM, "width"},
                      Field{"stages", &TilePlan::stages, kMinStages, kMaxStages},
                      Field{"slab", &TilePlan::slab, 1, kMany},
                      Field{"ring", &TilePlan::ring, 1, kMany},
                      Field{"delay", &TilePlan::delay, 0, kMany},
                      Field{"spread", &TilePlan::spread, 0, kMany},
                      Field{"combine", &TilePlan::combine_stages, 1, kMaxCombineStages},
                      Field{"lookahead", &TilePlan::lookahead, 0, 16},
                      Field{"fetch", &TilePlan::fetch, 64, 256},
                      Field{"burst", &TilePlan::burst, 1, 4},
                      Field{"in_l2", &TilePlan::in_l2, 0, 1},
                      Field{"sorters", &TilePlan::sort_ctas, 1, 256},
                      Field{"run", &TilePlan::run, 1, 64},
                      Field{"combine_run", &TilePlan::combine_run, 1, 64},
                      Field{"sparse_slab", &TilePlan::sparse_slab, 0, kMany},
                      Field{"prefetch", &TilePlan::prefetch, 0, 1024},
                      Field{"count_first", &TilePlan::count_first, 0, 1}};
  }
};

// Byte offsets from the workspace's first kAlignment boundary.
struct TileWorkspace {
  static constexpr int kAlignment = 256;

  size_t counters = 0, share_counts = 0, expert_table = 0, sorted_pairs = 0, live_pairs = 0;
  size_t tokens = 0, hidden = 0, expert_outputs = 0;
  size_t bytes = 0;  // with room to reach that boundary
};

TilePlan complete(const TilePlan& forced, const MoeProblem& problem, const Device& device);

// The rule that keeps a complete plan from serving a problem, or null.
const char* obstacle(const TilePlan& plan, const MoeProblem& problem, const Device& device);

// The ring holds only live pairs. Where there are at most so many, the device follows this plan with wider
// slabs instead.
std::optional<TilePlan> sparse_plan(const TilePlan& plan, const MoeProblem& problem, int ctas);
int most_live_pairs(const TilePlan& sparse, const TilePlan& plan, const MoeProblem& problem);

StageLayout stages_for(const TilePlan& plan, const MoeProblem& problem);
int first_bias(const TilePlan& plan, const MoeProblem& problem);
int shared_bytes(const TilePlan& plan, const MoeProblem& problem);
MoeSchedule schedule_for(const TilePlan& plan, const MoeProblem& problem, int tokens);

// Tokens or hidden activations in the workspace, in whole K tiles.
View padded_rows(const MoeProblem& problem, int64_t rows, int cols, void* memory);
TileWorkspace workspace_for(const TilePlan& plan, const MoeProblem& problem);

inline size_t workspace_bytes(const TilePlan& plan, const MoeProblem& problem) {
  return workspace_for(plan, problem).bytes;
}

}  // namespace ng::sm90
