// Hopper's plan for small FP8 GEMMs that fit shared memory.
#include "plan/sm90_slice_plan.hpp"

#include "sm90_problems.hpp"

namespace ng::sm90 {
namespace {

void expect_room(const SlicePlan& plan, const GemmProblem& problem, const Device& device) {
  SCOPED_TRACE(concat(describe(problem, device), ", ", plan::print(plan)));
  const SliceLayout layout = layout_for(plan, problem);
  const auto [rows_b, swap_ab] = kSliceKernels.at(kernel_for(plan, problem));
  EXPECT_LE(problem.a.rows, swap_ab ? rows_b : layout.strips * kStripRows);
  EXPECT_LE(plan.tile_n, swap_ab ? layout.strips * kStripRows : rows_b);
  EXPECT_LE((plan.tile_n + problem.a.rows) * kTileK, layout.k_tile_bytes);
  EXPECT_LE(plan.ctas(problem), device.sms);
  EXPECT_GE(layout.k_tiles * plan.split_k * kTileK, problem.b.cols);
  EXPECT_LE(layout.k_tiles, kMaxSliceKTiles);
  EXPECT_EQ((layout.weights | layout.k_tile_bytes | plan.tile_n * kTileK) % kSwizzleBytes, 0);
  // The last K tile's MMA, and the sums that the first CTA of a split receives.
  const int last = layout.weights + (layout.k_tiles - 1) * layout.k_tile_bytes;
  EXPECT_LE(last + (swap_ab ? kSliceRowsA : rows_b) * kTileK, layout.end);
  EXPECT_LE(last + (plan.tile_n + (swap_ab ? rows_b : kSliceRowsA)) * kTileK, layout.end);
  const int inboxes = ceil_div(rows_b / 8, plan.split_k) * layout.strips * plan.split_k * kSliceWarpgroups;
  EXPECT_LE(layout.weights + inboxes * 8 * kStripRows * 4, layout.end);
  EXPECT_LE(layout.end, device.shared_bytes);
}

TEST(SlicePlan, HasRoomForAllThatItsKernelTouches) {
  int served = 0;
  for (const Device& device : kDevices) {
    for (const int64_t m : {1, 8, 9, 17, 32, 33, 64, 65}) {
      for (const int64_t n : {1, 135, 2112, 5120, 8448, 8449}) {
        for (int64_t k = 16; k <= 9000; k += 16 + k / 64 * 16) {
          const GemmProblem problem = gemm_of({m, n, k});
          const auto plan = best_slice_plan(problem, device);
          if (!plan) continue;
          ++served;
          expect_room(*plan, problem, device);
        }
      }
    }
  }
  EXPECT_GT(served, 1000);
}

TEST(SlicePlan, IsChosenOnlyWhereItsMmasKeepUp) {
  const auto split = [](const GemmProblem& problem) {
    return choose_slice_plan(problem, kH100).value_or(SlicePlan{0, 0}).split_k;
  };
  EXPECT_EQ(split(gemm_of({64, 5120, 2048})), 1);
  EXPECT_EQ(split(gemm_of({32, 2048, 4096}, kBf16)), 2);
  EXPECT_EQ(split(gemm_of({16, 2112, 7168})), 2);
  EXPECT_EQ(split(gemm_of({17, 2112, 7168})), 0);
  EXPECT_EQ(split(gemm_of({65, 512, 512})), 0);
  EXPECT_EQ(split(gemm_of({16, 28672, 4096})), 0);
  EXPECT_EQ(split(gemm_of({16, 512, 512}, kPerGroup, kPerBlock, {.batch_invariant = true})), 0);
  EXPECT_EQ(split(gemm_of({16, 5120, 2048}, kPerGroup, kPerBlock, {.max_sms = 64})), 0);
  EXPECT_EQ(split(gemm_of({16, 64, 4096}, kPerGroup, kPerBlock, {.max_sms = 16})), 2);
  EXPECT_EQ(split(gemm_of({16, 64, 4096}, kPerGroup, kPerBlock, {.max_sms = 15})), 0);
}

TEST(SlicePlan, AForcedOneThatCannotServeIsRefused) {
  const auto force = [](const GemmShape& shape, const char* text) {
    return choose_slice_plan(gemm_of(shape, kPerGroup, kPerBlock, {.plan = text}), kH100);
  };
  EXPECT_TRUE(force({16, 2112, 7168}, "sm90-slices"));
  EXPECT_THROW(force({65, 512, 512}, "sm90-slices"), Error);
  EXPECT_THROW(force({33, 512, 512}, "sm90-slices tile_n=56"), Error);
  EXPECT_THROW(force({16, 512, 512}, "sm90-slices tile_n=12"), Error);
  EXPECT_THROW(force({16, 5120, 512}, "sm90-slices tile_n=32"), Error);
  EXPECT_THROW(force({16, 512, 7168}, "sm90-slices split_k=1"), Error);
  EXPECT_THROW(force({32, 8192, 4096}, "sm90-slices"), Error);
}

}  // namespace
}  // namespace ng::sm90
