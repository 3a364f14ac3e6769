// The rows of one pass, as runs that share a group's weights, and the tiles that they are cut into.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/problem.hpp"
#include "cpu/elements.hpp"
#include "cpu/threads.hpp"

namespace ng::cpu {

inline constexpr int kTaskRows = 96;  // bounds a task's stack and its share of L2
// A task owns whole groups of hidden activations, so it can quantise them.
inline constexpr int kTaskCols = kScaleBlock;

// Where the caller keeps a row.
struct Origin {
  int group;
  int64_t row;
};

struct Tile {
  Origin origin;      // of its first row
  int64_t first_row;  // in the pass
  int rows;
  int64_t first_col;
  int cols;
};

class Runs {
 public:
  // Runs may be empty.
  void add(int group, int64_t first_row, int64_t rows);
  void clear() { count_ = 0; }

  [[nodiscard]] bool full() const { return count_ == kMaxExperts; }
  [[nodiscard]] int32_t rows() const { return start_of(count_).row; }
  [[nodiscard]] Origin origin_of(int64_t row) const;

  // Calls task(tile), in parallel, on tiles that cover a GEMM with `width` columns and sums of `depth`.
  template <class Task>
  void for_each_tile(int64_t width, int64_t depth, int max_threads, const Task& task) const {
    const double cycles = static_cast<double>(rows()) * static_cast<double>(width * depth) / 4;
    parallel_for(threads_for(cycles, max_threads), start_of(count_).tile_row * ceil_div(width, kTaskCols),
                 [&](int64_t index) { task(tile_of(index, width)); });
  }

 private:
  // A place in the pass. Each run is cut into tile rows of at most kTaskRows.
  struct Mark {
    int32_t row, tile_row;
  };
  struct Run {
    int32_t group, first_row;
    Mark end;
  };

  [[nodiscard]] Mark start_of(int run) const { return run == 0 ? Mark{0, 0} : runs_[run - 1].end; }
  [[nodiscard]] int run_holding(int32_t Mark::*unit, int64_t index) const;
  [[nodiscard]] Tile tile_of(int64_t index, int64_t width) const;

  int count_ = 0;
  std::array<Run, kMaxExperts> runs_;  // only the first count_ are set: clearing all would slow small calls
};

// Calls add(group, first_row, rows) on the rows of `a` that belong to a group. See ng_gemm_args.
template <class Add>
void for_each_group(const View& a, Grouping grouping, const View& groups, int64_t group_count,
                    const Add& add) {
  switch (grouping) {
    case Grouping::kNone:
      return add(0, 0, a.rows);
    case Grouping::kCounts:
      for (int group = 0; group < group_count; ++group) add(group, 0, live_rows(groups, group, a.rows));
      return;
    case Grouping::kBands:
      for (int64_t row = 0; row < a.rows; row += kBandRows) {
        const int64_t group = index_at(groups, 0, row / kBandRows);
        if (group < 0 || group >= group_count) continue;
        add(static_cast<int>(group), row, std::min<int64_t>(kBandRows, a.rows - row));
      }
      return;
    case Grouping::kOffsets:
      int64_t begin = std::clamp<int64_t>(index_at(groups, 0, 0), 0, a.rows);
      for (int group = 0; group < group_count; ++group) {
        const int64_t end = std::clamp(index_at(groups, 0, group + 1), begin, a.rows);
        add(group, begin, end - begin);
        begin = end;
      }
      return;
  }
}

// Calls pass(runs) on those rows, at most `pass_rows` of them at a time.
template <class Pass>
void for_each_pass(const View& a, Grouping grouping, const View& groups, int64_t group_count,
                   int64_t pass_rows, const Pass& pass) {
  if (pass_rows == 0) return;
  Runs runs;
  for_each_group(a, grouping, groups, group_count, [&](int group, int64_t first_row, int64_t rows) {
    for (int64_t taken = 0; rows > 0; first_row += taken, rows -= taken) {
      taken = std::min(rows, pass_rows - runs.rows());
      runs.add(group, first_row, taken);
      if (runs.rows() < pass_rows && !runs.full()) continue;
      pass(runs);
      runs.clear();
    }
  });
  if (runs.rows() > 0) pass(runs);
}

}  // namespace ng::cpu
