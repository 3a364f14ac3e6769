// Checks that a schedule's tiles take each row, and each K tile, once.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "plan/gemm_schedule.hpp"
#include "plan_problems.hpp"

namespace ng::test {

// Of rows, or of K tiles.
struct Span {
  int first, count;
  auto operator<=>(const Span&) const = default;  // NOLINT(modernize-use-nullptr): it sees the 0 in <=>
};

inline testing::AssertionResult cover_once(std::vector<Span> spans, int begin, int end) {
  std::ranges::sort(spans);
  for (const Span& span : spans) {
    if (span.first != begin || span.count < 1)
      return testing::AssertionFailure() << span.count << " from " << span.first << " come at " << begin;
    begin += span.count;
  }
  if (begin == end) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "they end at " << begin << ", not " << end;
}

// The group that owns a M tile, for RowTiling::locate.
inline auto group_finder(const std::vector<int>& tile_begin) {
  return [&tile_begin](int m_tile) {
    return static_cast<int>(std::ranges::upper_bound(tile_begin, m_tile) - tile_begin.begin()) - 1;
  };
}

inline void check_grouped_tiles(const GemmSchedule& schedule, const std::vector<int>& row_begin) {
  std::vector<int> tile_begin{0};
  for (int group = 0; group < schedule.groups; ++group)
    tile_begin.push_back(tile_begin.back() +
                         schedule.row_tiling.tiles_for(row_begin[group + 1] - row_begin[group]));
  std::vector<std::vector<Span>> columns(schedule.n_tiles.value);
  for (int index = 0; index < tile_begin.back() * schedule.n_tiles.value; ++index) {
    const TilePlace tile = schedule.row_tiling.locate(
        index, schedule.n_tiles, {row_begin.data(), tile_begin.data()}, group_finder(tile_begin));
    ASSERT_LE(tile.rows, schedule.row_tiling.tile_m);
    ASSERT_GE(tile.first_row, row_begin.at(tile.group));
    ASSERT_LE(tile.first_row + tile.rows, row_begin.at(tile.group + 1));
    columns.at(tile.n_tile).push_back({tile.first_row, tile.rows});
  }
  for (const auto& column : columns) ASSERT_TRUE(cover_once(column, row_begin.front(), row_begin.back()));
}

// Where each group's rows begin. Masked groups are listed as if their live rows were packed.
inline std::vector<int> random_groups(const GemmProblem& problem, std::mt19937& random) {
  const auto rows = static_cast<int>(problem.a.rows);
  const bool counts = problem.grouping == Grouping::kCounts;
  std::vector<int> row_begin{counts ? 0 : between(random, 0, rows / 8)};
  for (int group = 0; group < problem.b.groups; ++group) {
    const int room = counts ? rows : rows - row_begin.back();
    const int share = one_of(random, {0, room, between(random, 0, room), between(random, 0, 150)});
    row_begin.push_back(row_begin.back() + std::min(share, room));
  }
  return row_begin;
}

}  // namespace ng::test
