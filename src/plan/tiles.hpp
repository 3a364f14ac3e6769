// A tile's sizes, how groups of rows fall into tiles, and the order of those tiles, for GEMMs and MoE layers.
// M counts tokens, and N weight rows.
#pragma once

#include "core/formats.hpp"

namespace ng {

inline constexpr int kTileK = 128;          // of a pipeline stage
inline constexpr int kTokenBytes = kTileK;  // of a token in one panel of a stage; 16-bit tokens take two
inline constexpr int kHalfN =
    128;  // weight rows come in halves; a gated tile has a half of gate and one of up
inline constexpr int kMaxTileN = 2 * kHalfN;
inline constexpr int kStepM = 16;       // tile_m is a multiple of this
inline constexpr int kFullTileM = 128;  // only a group's last tile may have a little more than a multiple
inline constexpr int kRaster = 16;      // M tiles that walk a group's weights together, sharing them in L2
static_assert(kTileK == kScaleBlock && kHalfN == kScaleBlock,
              "a K tile is promoted with one token scale, and a gated tile makes one group of activations");

// Of one weight row in a stage.
constexpr int row_bytes_of(WeightFormat format) { return kTileK * info_of(format).bits / 8; }
constexpr int scales_in_k_tile(WeightFormat format) { return kTileK / group_k_of(format); }

// Whether the weights pass through registers on their way to Hopper's tensor cores. MXFP8's need not, but it
// shares the main loop of the other formats that have groups.
constexpr bool needs_decoding(WeightFormat format) { return is_group_scaled(format); }

// Where each group's rows and M tiles begin; both have groups + 1 entries.
struct GroupTable {
  const int* row_begin;
  const int* tile_begin;
};

struct TilePlace {
  int group;
  int first_row, rows;
  int n_tile;
  bool shares_weights;  // with another M tile
};

// How rows are cut into M tiles.
struct RowTiling {
  int tile_m;    // the most rows in a tile
  Divisor step;  // the rows of each tile but the last

  static constexpr RowTiling of(int tile_m) {
    return {tile_m, Divisor::of(tile_m > kFullTileM ? tile_m / kFullTileM * kFullTileM : tile_m)};
  }

  [[nodiscard]] NG_HOST_DEVICE int tiles_for(int rows) const {
    return rows <= tile_m ? least(rows, 1) : 2 + step.quotient(rows - tile_m - 1);
  }

  // Sets the rows of the `index`th of the `tiles` that cover [begin, end).
  NG_HOST_DEVICE void place(TilePlace& tile, int index, int tiles, int begin, int end) const {
    tile.first_row = begin + index * step.value;
    tile.rows = index + 1 < tiles ? step.value : end - tile.first_row;
    tile.shares_weights = tiles > 1;
  }

  // Tile `index` of all M tiles x `n_tiles`. find_group(t) returns the group that owns M tile t.
  template <class FindGroup>
  [[nodiscard]] NG_HOST_DEVICE TilePlace locate(int index, Divisor n_tiles, const GroupTable& table,
                                                FindGroup find_group) const {
    TilePlace tile{};
    const int some_m_tile = n_tiles.quotient(index);
    tile.group = find_group(some_m_tile);
    const int first_tile = table.tile_begin[tile.group];
    const int tiles = table.tile_begin[tile.group + 1] - first_tile;
    const int raster_begin = (some_m_tile - first_tile) & -kRaster;
    const int raster = least(kRaster, tiles - raster_begin);
    const int in_raster = index - (first_tile + raster_begin) * n_tiles.value;
    tile.n_tile = raster == 1 ? in_raster : in_raster / raster;
    place(tile, raster_begin + in_raster - tile.n_tile * raster, tiles, table.row_begin[tile.group],
          table.row_begin[tile.group + 1]);
    return tile;
  }
};

}  // namespace ng
