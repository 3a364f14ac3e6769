// How the portable kernels run a product, or the two products of a layer.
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
  int shared_bytes = 0;  // that one block may have
};

struct GemmPlan {
  int width = plan::kOpen;  // the most rows in a tile
  int stages = plan::kOpen;
  int split = plan::kOpen;  // blocks that share a tile's K

  static constexpr std::string_view kName = "portable-gemm";
  static constexpr auto fields() {
    using Field = plan::Field<GemmPlan>;
    return std::array{Field{"width", &GemmPlan::width, kRowStep, kMaxWidth},
                      Field{"stages", &GemmPlan::stages, kMinStages, kMaxStages},
                      Field{"split", &GemmPlan::split, 1, kMaxSplit}};
  }
};

// Of a masked layer.
struct LayerPlan {
  int width = plan::kOpen;
  int stages = plan::kOpen;
  int up_split = plan::kOpen, down_split = plan::kOpen;

  [[nodiscard]] GemmPlan up() const { return {std::min(width, kMaxGatedWidth), stages, up_split}; }
  [[nodiscard]] GemmPlan down() const { return {width, stages, down_split}; }

  static constexpr std::string_view kName = "portable-layer";
  static constexpr auto fields() {
    using Field = plan::Field<LayerPlan>;
    return std::array{Field{"width", &LayerPlan::width, kRowStep, kMaxWidth},
                      Field{"stages", &LayerPlan::stages, kMinStages, kMaxStages},
                      Field{"up_split", &LayerPlan::up_split, 1, kMaxSplit},
                      Field{"down_split", &LayerPlan::down_split, 1, kMaxSplit}};
  }
};

struct MoePlan : LayerPlan {
  int pass_tokens = plan::kOpen;  // taken at a time, which bounds the workspace

  static constexpr std::string_view kName = "portable-moe";
  static constexpr auto fields() {
    constexpr auto kLayer = LayerPlan::fields();
    std::array<plan::Field<MoePlan>, kLayer.size() + 1> all{
        {{"pass", &MoePlan::pass_tokens, 1, kMaxPassTokens}}};
    for (size_t i = 0; i < kLayer.size(); ++i)
      all.at(i + 1) = {kLayer.at(i).name, kLayer.at(i).member, kLayer.at(i).least, kLayer.at(i).most};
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
  return GemmSchedule::of(problem, {.width = plan.width, .columns = kColumns, .split = plan.split}, gated);
}

}  // namespace ng::portable
