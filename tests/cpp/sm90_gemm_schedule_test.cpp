// The tiles of a Hopper GEMM, dealt out on the host as the kernel's scheduler deals them.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "plan/sm90_gemm_plan.hpp"
#include "sm90_problems.hpp"
#include "tile_cover.hpp"

namespace ng::sm90 {
namespace {

TEST(Divisor, IsExactBelowTwoTo31) {
  std::mt19937 random(1);
  std::vector<int> divisors{kMost - 1, kMost};
  for (int value = 1; value <= 5000; ++value)
    divisors.insert(divisors.end(), {value, between(random, 1, kMost)});
  for (int bit = 2; bit < 31; ++bit)
    divisors.insert(divisors.end(), {(1 << bit) - 1, 1 << bit, (1 << bit) + 1});
  for (const int value : divisors) {
    const Divisor divisor = Divisor::of(value);
    // A rounded-up multiplier errs first just below the largest multiple, and a low one at it.
    const int top = kMost / value * value;
    for (const int dividend : {0, value - 1, value, top - 1, top, kMost, between(random, 1, kMost)})
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
  }
}

// The CTAs of each cluster start on one tile, or on a pair of them, and share out the K of each.
void check_clusters(const GemmSchedule& schedule, int k_tiles) {
  const int split = schedule.split_k.value, cluster = split * schedule.multicast;
  ASSERT_EQ(schedule.wave % schedule.multicast, 0);
  std::vector<std::vector<Span>> parts(schedule.wave);
  for (int cta = 0; cta < schedule.wave * split; ++cta) {
    const KRange range = schedule.k_range(cta);
    const int side = cta % schedule.multicast;
    // CTAs address each other by this rank.
    ASSERT_EQ(range.part * schedule.multicast + side, cta % cluster);
    ASSERT_EQ(schedule.first_tile(cta), cta / cluster * schedule.multicast + side);
    ASSERT_EQ(range.first, schedule.k_range(cta - side).first);
    parts.at(schedule.first_tile(cta)).push_back({range.first, range.count});
  }
  for (const auto& tile : parts) ASSERT_TRUE(cover_once(tile, 0, k_tiles));
}

void check_dense_tiles(const GemmSchedule& schedule, const GemmProblem& problem) {
  // A CTA adds up its parts in its stages, so it can have no second tile.
  if (schedule.split_k.value > 1) {
    ASSERT_EQ(schedule.wave, schedule.dense_tiles());
  }
  ASSERT_EQ(schedule.dense_tiles() % schedule.multicast, 0);
  std::vector<std::vector<Span>> columns(schedule.n_tiles.value);
  for (int index = 0; index < schedule.dense_tiles(); ++index) {
    const TilePlace tile = schedule.dense_tile(index);
    const bool second = index % schedule.multicast == 1;
    ASSERT_LE(tile.rows, schedule.row_tiling.tile_m);
    if (second) {
      ASSERT_EQ(tile.n_tile, schedule.dense_tile(index - 1).n_tile);
    }
    if (problem.grouping == Grouping::kBands) {
      ASSERT_EQ(tile.first_row / kBandRows, (tile.first_row + tile.rows - 1) / kBandRows);
    }
    if (!second || tile.rows > 0) columns.at(tile.n_tile).push_back({tile.first_row, tile.rows});
  }
  for (const auto& column : columns) ASSERT_TRUE(cover_once(column, 0, static_cast<int>(problem.a.rows)));
}

void walk(const GemmProblem& problem, const std::string& text, const Device& device, std::mt19937& random) {
  SCOPED_TRACE(concat(describe(problem, device), ", ", text));
  const GemmPlan plan = forced(problem, text, device);
  const GemmSchedule schedule = schedule_for(plan, problem, device, 0);
  ASSERT_EQ(schedule.n_tiles.value, ceil_div(problem.b.rows, plan.tile_n));
  check_clusters(schedule, static_cast<int>(ceil_div(problem.b.cols, kScaleBlock)));
  if (problem.grouping == Grouping::kNone || problem.grouping == Grouping::kBands) {
    check_dense_tiles(schedule, problem);
  } else {
    ASSERT_EQ(plan.split_k * plan.multicast, 1);
    check_grouped_tiles(schedule, random_groups(problem, random));
  }
}

TEST(Sm90GemmSchedule, ListedPlansTakeEachTileAndEachKTileOnce) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    const auto grouping = one_of(
        random, {Grouping::kNone, Grouping::kNone, Grouping::kOffsets, Grouping::kBands, Grouping::kCounts});
    const GemmProblem problem =
        gemm_of({.m = between(random, 1, one_of(random, {20, 300, 5000})),
                 .n = between(random, 1, one_of(random, {300, 3000})),
                 .k = 16 * between(random, 1, one_of(random, {40, 1 << 16})),
                 .grouping = grouping,
                 .groups = grouping == Grouping::kNone ? 1 : one_of(random, {1, 3, 33})},
                kPerRow, one_of(random, {kPerBlock, kPerRow, kPerGroup, kInt4By64}),
                {.fast_accumulate = seed % 2 == 0, .max_sms = one_of(random, {0, 0, 1, 5, 64})});
    const Device& device = kDevices[seed % kDevices.size()];
    for (const std::string& text : list_plans(problem, device))
      ASSERT_NO_FATAL_FAILURE(walk(problem, text, device, random)) << "seed " << seed;
  }
}

TEST(Sm90GemmSchedule, EveryCountOfMTilesInEveryRaster) {
  std::mt19937 random(2);
  for (const char* tile : {"tile_m=16", "tile_m=144", "tile_m=128 multicast=1", "tile_m=128 multicast=2"}) {
    for (const int raster : {1, 2, 3, 5, 16, 256}) {
      const std::string text = concat("sm90-gemm tile_n=256 split_k=1 ctas=7 raster=", raster, ' ', tile);
      for (int tiles = 1; tiles <= 35; ++tiles) {
        for (const int more : {-127, 0, 16, 17})
          ASSERT_NO_FATAL_FAILURE(walk(gemm_of({tiles * kFullTileM + more, 700, 256}), text, kH100, random));
      }
    }
  }
}

TEST(Sm90GemmSchedule, EverySplitOfEveryKUpToTenThousand) {
  std::mt19937 random(3);
  for (int split = 2; split <= kMaxCluster; ++split) {
    for (int multicast = 1; multicast <= kMaxCluster / split; ++multicast) {
      const std::string text =
          concat("sm90-gemm tile_m=128 tile_n=128 split_k=", split, " multicast=", multicast);
      for (int k = (split - 1) * kScaleBlock + 16; k <= 10000; k += 16)
        ASSERT_NO_FATAL_FAILURE(walk(gemm_of({300, 300, k}), text, kH100, random));
    }
  }
}

// Too many tiles to walk, but an overflow would show at the far corner.
TEST(Sm90GemmSchedule, LastTileOfAHugeGemmEndsAtItsCorner) {
  for (const GemmShape& sizes : {GemmShape{kMost, 1, 16}, GemmShape{kMost - 200, 300, 16},
                                 GemmShape{1, kMost, 16}, GemmShape{1 << 18, 1 << 18, 16}}) {
    const GemmProblem problem = gemm_of(sizes);
    for (const std::string& text : list_plans(problem, kH100)) {
      const GemmPlan plan = forced(problem, text);
      const GemmSchedule schedule = schedule_for(plan, problem, kH100, 0);
      TilePlace tile = schedule.dense_tile(schedule.dense_tiles() - 1);
      if (tile.rows <= 0) tile = schedule.dense_tile(schedule.dense_tiles() - 2);
      EXPECT_LE(tile.rows, plan.tile_m) << text;
      EXPECT_EQ(int64_t{tile.first_row} + tile.rows, sizes.m) << text;
      EXPECT_EQ(tile.n_tile, (sizes.n - 1) / plan.tile_n) << text;
    }
  }
}

TEST(Sm90GemmSchedule, GatedTileTakesABlockOfChannelsFromEachHalf) {
  for (const int channels : {16, 128, 144, 2048}) {
    const GemmProblem problem = gemm_of({64, 2 * channels, 512, Grouping::kCounts, 4});
    const GemmPlan plan = forced(problem, "sm90-gemm tile_n=256 tile_m=64");
    EXPECT_EQ(schedule_for(plan, problem, kH100, channels).n_tiles.value, ceil_div(channels, kScaleBlock));
  }
}

}  // namespace
}  // namespace ng::sm90
