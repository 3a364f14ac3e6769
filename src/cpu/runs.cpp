#include "cpu/runs.hpp"

namespace ng::cpu {

void Runs::add(int group, int64_t first_row, int64_t rows) {
  const Mark start = start_of(count_);
  const Mark end{static_cast<int32_t>(start.row + rows),
                 static_cast<int32_t>(start.tile_row + ceil_div(rows, kTaskRows))};
  runs_[count_++] = {group, static_cast<int32_t>(first_row), end};
}

int Runs::run_holding(int32_t Mark::*unit, int64_t index) const {
  const auto ends_before = [&](const Run& run) { return run.end.*unit <= index; };
  return static_cast<int>(std::partition_point(runs_.data(), runs_.data() + count_, ends_before) -
                          runs_.data());
}

Origin Runs::origin_of(int64_t row) const {
  const int run = run_holding(&Mark::row, row);
  return {runs_[run].group, runs_[run].first_row + (row - start_of(run).row)};
}

Tile Runs::tile_of(int64_t index, int64_t width) const {
  const int64_t tiles_across = ceil_div(width, kTaskCols);
  const int64_t tile_row = index / tiles_across;
  const int64_t first_col = index % tiles_across * kTaskCols;
  const int place = run_holding(&Mark::tile_row, tile_row);
  const Run& run = runs_[place];
  const Mark start = start_of(place);
  // Tiles of equal height, so that none decodes the weights for the sake of a few rows.
  const int64_t rows = run.end.row - start.row;
  const int64_t tile_rows = run.end.tile_row - start.tile_row;
  const int64_t begin = rows * (tile_row - start.tile_row) / tile_rows;
  const int64_t end = rows * (tile_row - start.tile_row + 1) / tile_rows;
  return {.origin = {run.group, run.first_row + begin},
          .first_row = start.row + begin,
          .rows = static_cast<int>(end - begin),
          .first_col = first_col,
          .cols = static_cast<int>(std::min<int64_t>(kTaskCols, width - first_col))};
}

}  // namespace ng::cpu
