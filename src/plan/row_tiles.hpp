// How groups of rows fall into tiles, and the order of those tiles. MoE layers and grouped products share it.
#pragma once

#include "core/arithmetic.hpp"

namespace ng {

inline constexpr int kTileColumns = 256;  // weight rows in the largest tile
inline constexpr int kFullRows = 128;     // the most efficient tile; only a group's last may have more
inline constexpr int kBandTiles = 16;  // row tiles that walk a group's weights together, sharing them in L2

// Where each group's rows and row tiles begin; both have groups + 1 entries.
struct GroupTable {
  const int* row_begin;
  const int* tile_begin;
};

struct RowTile {
  int group;
  int first_row, rows;
  int column;           // in tiles
  bool shares_weights;  // with another row tile
};

NG_HOST_DEVICE int least(int a, int b) { return a < b ? a : b; }

// Division is slow on a GPU, and a small batch mostly has these two easy cases.
NG_HOST_DEVICE int quotient(int value, int divisor) {
  if (divisor == 1) return value;
  return value < divisor ? 0
                         : static_cast<int>(static_cast<unsigned>(value) / static_cast<unsigned>(divisor));
}

// `width`: the most rows in a tile.
NG_HOST_DEVICE int row_tiles_for(int rows, int width) {
  if (rows <= width) return least(rows, 1);
  return 1 + (width < kFullRows ? quotient(rows - 1, width) : ceil_div(rows - width, kFullRows));
}

// Sets the rows of the `index`th of the `tiles` that cover [begin, end).
NG_HOST_DEVICE void place_rows(RowTile& tile, int index, int tiles, int begin, int end, int width) {
  const int full_rows = least(width, kFullRows);
  tile.first_row = begin + index * full_rows;
  tile.rows = index + 1 < tiles ? full_rows : end - tile.first_row;
  tile.shares_weights = tiles > 1;
}

// Tile `index` of all row tiles x `columns`. find_group(t) returns the group that owns row tile t.
template <class FindGroup>
NG_HOST_DEVICE RowTile locate_tile(int index, int columns, int width, const GroupTable& table,
                                   FindGroup find_group) {
  RowTile tile{};
  const int some_row_tile = quotient(index, columns);
  tile.group = find_group(some_row_tile);
  const int first_tile = table.tile_begin[tile.group];
  const int tiles = table.tile_begin[tile.group + 1] - first_tile;
  const int band_begin = (some_row_tile - first_tile) & -kBandTiles;
  const int band_tiles = least(kBandTiles, tiles - band_begin);
  const int in_band = index - (first_tile + band_begin) * columns;
  tile.column = quotient(in_band, band_tiles);
  place_rows(tile, band_begin + in_band - tile.column * band_tiles, tiles, table.row_begin[tile.group],
             table.row_begin[tile.group + 1], width);
  return tile;
}

}  // namespace ng
