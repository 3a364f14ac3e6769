// How Hopper runs a GEMM, or both GEMMs of a masked layer.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "plan/gemm_schedule.hpp"
#include "plan/plan_text.hpp"
#include "plan/sm90_device.hpp"
#include "plan/sm90_kernels.hpp"
#include "plan/sm90_layout.hpp"

namespace ng::sm90 {

struct GemmPlan {
  // The plan's shape, which the time model chooses.
  int tile_m = plan::kOpen;  // at most
  int tile_n = plan::kOpen;
  int split_k = plan::kOpen;    // CTAs that share a tile's K
  int multicast = plan::kOpen;  // M tiles that share a fetch of the weights
  int promote = plan::kOpen;    // 0: the accumulators stay in the tensor core

  int stages = plan::kOpen;
  int raster = plan::kOpen;       // M tiles that walk along N together
  int ctas = plan::kOpen;         // at most
  int prefetch = plan::kOpen;     // K tiles that are asked of L2 while the previous kernel finishes
  int pdl_trigger = plan::kOpen;  // stages still to load when a CTA lets the next kernel start
  int lookahead = plan::kOpen;    // stages still to load when a CTA draws a ticket; 0: tiles are dealt out

  const Kernel* kernel = nullptr;  // that has this shape

  // Whether tokens may be the M operand of both warpgroups. Such tiles leave through shared memory.
  [[nodiscard]] bool has_full_tiles() const {
    return tile_m > kSmallTileM && !needs_decoding(kernel->format);
  }

  static constexpr std::string_view kName = "sm90-gemm";
  static constexpr auto fields() {
    using Field = plan::Field<GemmPlan>;
    constexpr int kMany = 1 << 20;
    return std::array{Field{"tile_m", &GemmPlan::tile_m, kStepM, kTallTileM, "width"},
                      Field{"tile_n", &GemmPlan::tile_n, 64, kMaxTileN, "columns"},
                      Field{"split_k", &GemmPlan::split_k, 1, kMaxCluster, "split"},
                      Field{"multicast", &GemmPlan::multicast, 1, 2, "pair"},
                      Field{"promote", &GemmPlan::promote, 0, 1},
                      Field{"stages", &GemmPlan::stages, kMinStages, kMaxStages},
                      Field{"raster", &GemmPlan::raster, 1, 256, "band"},
                      Field{"ctas", &GemmPlan::ctas, 1, kMany, "blocks"},
                      Field{"prefetch", &GemmPlan::prefetch, 0, 64},
                      Field{"pdl_trigger", &GemmPlan::pdl_trigger, 0, kAtStart, "handover"},
                      Field{"lookahead", &GemmPlan::lookahead, 0, 64}};
  }
};

// The plan that options.plan names, or else the fastest.
GemmPlan choose_plan(const GemmProblem& problem, const Device& device);
GemmPlan choose_plan(const MaskedMoeProblem& problem, const Device& device);

// Among the kernels that store their result transposed.
GemmPlan choose_transposed_plan(const GemmProblem& problem, const Device& device);

// Of a masked layer's second GEMM, whose MMA may have another type.
GemmPlan plan_of_down(GemmPlan plan);

// The chosen plan, then the best of each other kind.
std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device);
std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device);

size_t workspace_bytes(const GemmPlan& plan, const GemmProblem& problem);
size_t workspace_bytes(const GemmPlan& plan, const MaskedMoeProblem& problem);

// The parts of a split K start at multiples of 1 << this many K tiles.
int k_shift_for(const GemmPlan& plan, const GemmProblem& problem);

// `channels` is I where the weights are gate and up, and a tile takes a half from each; otherwise 0.
GemmSchedule schedule_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                          int channels);
GemmLayout layout_for(const GemmPlan& plan, const GemmProblem& problem, bool gated);

// The most tiles that can run at once.
int max_wave(const GemmPlan& plan, const GemmProblem& problem, const Device& device);

}  // namespace ng::sm90
