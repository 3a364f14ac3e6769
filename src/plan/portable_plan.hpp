// How the portable kernels run a GEMM, or the two GEMMs of a layer.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "plan/gemm_schedule.hpp"
#include "plan/plan_text.hpp"
#include "plan/portable_layout.hpp"

namespace ng::portable {

inline constexpr int kMaxPassTokens = 1 << 20;

struct Device {
  int sms = 0;
  int shared_bytes = 0;  // that one CTA may have
};

struct GemmPlan {
  int tile_m = plan::kOpen;  // at most
  int stages = plan::kOpen;
  int split_k = plan::kOpen;  // CTAs that share a tile's K

  static constexpr std::string_view kName = "portable-gemm";
  static constexpr auto fields() {
    using Field = plan::Field<GemmPlan>;
    return std::array{Field{"tile_m", &GemmPlan::tile_m, kStepM, kMaxTileM, "width"},
                      Field{"stages", &GemmPlan::stages, kMinStages, kMaxStages},
                      Field{"split_k", &GemmPlan::split_k, 1, kMaxSplitK, "split"}};
  }
};

// Of a masked layer.
struct LayerPlan {
  int tile_m = plan::kOpen;
  int stages = plan::kOpen;
  int up_split_k = plan::kOpen, down_split_k = plan::kOpen;

  [[nodiscard]] GemmPlan up() const { return {std::min(tile_m, kMaxGatedTileM), stages, up_split_k}; }
  [[nodiscard]] GemmPlan down() const { return {tile_m, stages, down_split_k}; }

  static constexpr std::string_view kName = "portable-layer";
  static constexpr auto fields() {
    using Field = plan::Field<LayerPlan>;
    return std::array{Field{"tile_m", &LayerPlan::tile_m, kStepM, kMaxTileM, "width"},
                      Field{"stages", &LayerPlan::stages, kMinStages, kMaxStages},
                      Field{"up_split_k", &LayerPlan::up_split_k, 1, kMaxSplitK, "up_split"},
                      Field{"down_split_k", &LayerPlan::down_split_k, 1, kMaxSplitK, "down_split"}};
  }
};

struct MoePlan : LayerPlan {
  int pass_tokens = plan::kOpen;  // taken at a time, which bounds the workspace

  static constexpr std::string_view kName = "portable-moe";
  static constexpr auto fields() {
    constexpr auto kLayer = LayerPlan::fields();
    std::array<plan::Field<MoePlan>, kLayer.size() + 1> all{
        {{"pass", &MoePlan::pass_tokens, 1, kMaxPassTokens}}};
    size_t next = 1;
    for (const auto& [name, member, least, most, former_name] : kLayer)
      all.at(next++) = {name, member, least, most, former_name};
    return all;
  }
};

// The plan that options.plan names, or else the fastest.
GemmPlan choose_plan(const GemmProblem& problem, const Device& device);
LayerPlan choose_plan(const MaskedMoeProblem& problem, const Device& device);
MoePlan choose_plan(const MoeProblem& problem, const Device& device);

// The chosen plan, then others that differ from it in kind.
std::vector<std::string> list_plans(const GemmProblem& problem, const Device& device);
std::vector<std::string> list_plans(const MaskedMoeProblem& problem, const Device& device);
std::vector<std::string> list_plans(const MoeProblem& problem, const Device& device);

// `gated`: the weights are gate and up. A tile then has 128 channels, and takes them in two halves.
inline GemmSchedule schedule_for(const GemmPlan& plan, const GemmProblem& problem, bool gated) {
  return GemmSchedule::of(problem, {.tile_m = plan.tile_m, .tile_n = kTileN, .split_k = plan.split_k}, gated);
}

}  // namespace ng::portable
