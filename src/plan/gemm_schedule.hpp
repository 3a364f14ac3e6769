// Which tiles, and which part of their K, each block of a product takes. A team is the blocks that share one
// tile's K. A cluster is one team, or a pair of teams whose tiles have the same weights.
#pragma once

#include <bit>

#include "core/problem.hpp"
#include "plan/row_tiles.hpp"

namespace ng {

// Divides values below 2^31 by a multiplication.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)));
    return {value, static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value)), shift};
  }

  [[nodiscard]] NG_HOST_DEVICE int quotient(int dividend) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * multiplier >> shift);
  }
};

struct KRange {
  int part;  // the block's place in its team
  int first, blocks;
};

struct Tiling {
  int width, columns;  // the most rows, and weight rows, in a tile
  int split = 1, pair = 1;
  int band = kBandTiles;
  int k_shift = 0;
};

struct GemmSchedule {
  int groups;
  int rows;   // of all groups together, or the capacity of each masked one
  int width;  // the most rows in a tile
  int columns, k_blocks;
  int k_shift;  // a part of K starts at a multiple of 1 << this many blocks
  int teams;
  int pair;       // 1 or 2
  Divisor split;  // blocks in a team

  // A dense product walks its columns with one band of row tiles at a time.
  int row_tiles;     // that have rows
  int padded_tiles;  // a whole number of pairs
  Divisor band, band_area, last_band;

  // All but `teams`, which depends on the device. `gated`: a tile has 128 channels of gate and of up.
  static GemmSchedule of(const GemmProblem& problem, const Tiling& tiling, bool gated) {
    const auto rows = static_cast<int>(problem.a.rows);
    const auto columns = static_cast<int>(gated ? ceil_div(problem.b.rows / 2, kScaleBlock)
                                                : ceil_div(problem.b.rows, tiling.columns));
    const int row_tiles = row_tiles_for(rows, tiling.width);
    const int padded_tiles = round_up(row_tiles, tiling.pair);
    const int band = std::min(round_up(tiling.band, tiling.pair), padded_tiles);
    return {.groups = static_cast<int>(problem.b.groups),
            .rows = rows,
            .width = tiling.width,
            .columns = columns,
            .k_blocks = static_cast<int>(ceil_div(problem.b.cols, kScaleBlock)),
            .k_shift = tiling.k_shift,
            .teams = 0,
            .pair = tiling.pair,
            .split = Divisor::of(tiling.split),
            .row_tiles = row_tiles,
            .padded_tiles = padded_tiles,
            .band = Divisor::of(band),
            .band_area = Divisor::of(band * columns),
            .last_band = Divisor::of((padded_tiles - 1) % band + 1)};
  }

  [[nodiscard]] NG_HOST_DEVICE int first_tile(int block) const {
    return split.quotient(block >> (pair - 1)) * pair + (block & (pair - 1));
  }

  [[nodiscard]] NG_HOST_DEVICE KRange k_range(int block) const {
    const int member = block >> (pair - 1);
    const int part = member - split.quotient(member) * split.value;
    const int runs = ((k_blocks - 1) >> k_shift) + 1;
    const auto start_of = [&](int index) { return least(split.quotient(index * runs) << k_shift, k_blocks); };
    return {part, start_of(part), start_of(part + 1) - start_of(part)};
  }

  [[nodiscard]] NG_HOST_DEVICE int dense_tiles() const { return padded_tiles * columns; }

  // The tile that pads the last pair has no positive row count.
  [[nodiscard]] NG_HOST_DEVICE RowTile dense_tile(int index) const {
    const int band_begin = band_area.quotient(index) * band.value;
    const int in_band = index - band_begin * columns;
    const Divisor tiles = band_begin + band.value > padded_tiles ? last_band : band;
    RowTile tile{};
    tile.column = tiles.quotient(in_band);
    place_rows(tile, band_begin + in_band - tile.column * tiles.value, row_tiles, 0, rows, width);
    return tile;
  }
};

}  // namespace ng
