// How Hopper runs a product, or both products of a masked layer.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "plan/gemm_schedule.hpp"
#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_gemm_layout.hpp"

namespace ng::sm90 {

inline constexpr std::array kFullColumns{64, 96, 128, 160, 192, 256};

struct GemmPlan {
  int width = plan::kOpen;    // the most rows in a tile
  int columns = plan::kOpen;  // weight rows in a tile
  int split = plan::kOpen;    // blocks that share a tile's K
  int pair = plan::kOpen;     // 2: neighbouring row tiles fetch their weights once
  int promote = plan::kOpen;  // 0: the sums stay in the tensor core
  int stages = plan::kOpen;
  int band = plan::kOpen;       // row tiles that walk the columns together
  int blocks = plan::kOpen;     // at most
  int prefetch = plan::kOpen;   // blocks of K that are asked of L2 while the previous kernel finishes
  int handover = plan::kOpen;   // stages still to load when a block lets the next kernel start
  int lookahead = plan::kOpen;  // stages still to load when a block draws a ticket; 0: tiles are dealt out

  // The three families of kernels; the third is the mixed one.
  [[nodiscard]] bool is_slim() const { return width <= kNarrowWidth && columns == kScaleBlock; }
  [[nodiscard]] bool is_full(const View& weights) const {
    return width == kFullRows && weights.format == NG_E4M3;
  }
  [[nodiscard]] bool has_full_tiles(const View& weights) const {
    return width > kNarrowWidth && weights.format == NG_E4M3;
  }

  static constexpr std::string_view kName = "sm90-gemm";
  static constexpr auto fields() {
    using Field = plan::Field<GemmPlan>;
    constexpr int kMany = 1 << 20;
    return std::array{Field{"width", &GemmPlan::width, kRowStep, kMaxWidth},
                      Field{"columns", &GemmPlan::columns, kFullColumns[0], kTileColumns},
                      Field{"split", &GemmPlan::split, 1, kMaxCluster},
                      Field{"pair", &GemmPlan::pair, 1, 2},
                      Field{"promote", &GemmPlan::promote, 0, 1},
                      Field{"stages", &GemmPlan::stages, kMinStages, kMaxStages},
                      Field{"band", &GemmPlan::band, 1, 256},
                      Field{"blocks", &GemmPlan::blocks, 1, kMany},
                      Field{"prefetch", &GemmPlan::prefetch, 0, 64},
                      Field{"handover", &GemmPlan::handover, 0, kAtStart},
                      Field{"lookahead", &GemmPlan::lookahead, 0, 64}};
  }
};

// The plan that options.plan names, or else the fastest.
GemmPlan choose_plan(const GemmProblem& problem, const Device& device);
GemmPlan choose_plan(const MaskedMoeProblem& problem, const Device& device);

// The chosen plan, then the best of each other kind.
std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device);
std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device);

size_t workspace_bytes(const GemmPlan& plan, const GemmProblem& problem);
size_t workspace_bytes(const GemmPlan& plan, const MaskedMoeProblem& problem);

// The parts of a split start at multiples of 1 << this many blocks of K.
int k_shift_for(const GemmPlan& plan, const GemmProblem& problem);

// `gated`: the weights are gate and up, and a tile takes half its columns from each.
GemmSchedule schedule_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device, bool gated);
GemmLayout layout_for(const GemmPlan& plan, const GemmProblem& problem, bool gated);

// Microseconds, from the plan's first five fields.
double estimate_time(const GemmPlan& plan, const GemmProblem& problem, const Device& device);

// How many teams can run at once.
int team_capacity(const GemmPlan& plan, const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
