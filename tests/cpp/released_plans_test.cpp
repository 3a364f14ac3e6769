// Plans as release 0.1.0 printed them still select the same plans.
#include <gtest/gtest.h>

#include <regex>
#include <string>

#include "plan/portable_plan.hpp"
#include "plan/sm90_gemm_plan.hpp"
#include "plan/sm90_moe_plan.hpp"
#include "sm90_problems.hpp"

namespace ng::test {
namespace {

constexpr portable::Device kL40S{142, 101376};

// No field has moved, so only their names may differ, and new ones follow.
template <class Problem, class Device>
void expect_selected(const Problem& problem, const Device& device, const std::string& text) {
  const std::regex field_name(" \\w+=");
  const std::string values = std::regex_replace(text, field_name, " ") + ' ';
  const std::string selected =
      std::regex_replace(text_of(forced(problem, text, device)), field_name, " ") + ' ';
  EXPECT_EQ(selected.substr(0, values.size()), values);
}

TEST(ReleasedPlans, OfAGemm) {
  const GemmProblem gemm = gemm_of({256, 4096, 7168});
  for (const char* text :
       {"width=128 columns=64 split=1 pair=2 promote=1 stages=8 band=16 blocks=128 prefetch=0 "
        "handover=1048576",
        "width=32 columns=128 split=1 pair=1 promote=1 stages=5 band=16 blocks=128 prefetch=4 handover=4",
        "width=144 columns=256 split=1 pair=1 promote=1 stages=4 band=16 blocks=32 prefetch=0 "
        "handover=1048576",
        "width=128 columns=192 split=2 pair=2 promote=1 stages=5 band=16 blocks=88 prefetch=0 "
        "handover=1048576"})
    expect_selected(gemm, sm90::kH100, concat("sm90-gemm ", text, " lookahead=0"));
  expect_selected(gemm, kL40S, "portable-gemm width=32 stages=4 split=3");
}

TEST(ReleasedPlans, OfAMaskedLayer) {
  const MaskedMoeProblem layer = masked_layer_of({32, 128, 7168, 2048});
  expect_selected(
      layer, sm90::kH100,
      "sm90-gemm width=64 columns=256 split=1 pair=1 promote=1 stages=5 band=16 blocks=132 prefetch=0 "
      "handover=1048576 lookahead=4");
  expect_selected(layer, kL40S, "portable-layer width=16 stages=5 up_split=1 down_split=1");
}

TEST(ReleasedPlans, OfALayer) {
  const MoeProblem layer = layer_of(kDeepSeekTp8, 1);
  expect_selected(layer, sm90::kH100, "sm90-pairs up_stages=3 down_stages=3 groups=4 handover=4");
  expect_selected(
      layer, sm90::kH100,
      "sm90-tiles pass=1 width=64 stages=4 slab=2 ring=2 delay=264 spread=16384 combine=2 lookahead=2 "
      "fetch=256 burst=2 in_l2=1 sorters=1");
  expect_selected(layer, kL40S, "portable-moe pass=1 width=64 stages=3 up_split=2 down_split=2");
}

}  // namespace
}  // namespace ng::test
