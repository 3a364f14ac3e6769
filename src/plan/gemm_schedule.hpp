// Which tiles, and which part of their K, each CTA of a GEMM takes. A cluster is split_k x multicast CTAs:
// the parts of one tile, or of two M tiles that have the same weights.
#pragma once

#include "core/problem.hpp"
#include "plan/tiles.hpp"

namespace ng {

struct KRange {
  int part;          // of a split K
  int first, count;  // in K tiles
};

struct Tiling {
  int tile_m, tile_n;
  int split_k = 1, multicast = 1;
  int raster = kRaster;
  int k_shift = 0;
};

struct GemmSchedule {
  int groups;
  int rows;  // of all groups together, or the capacity of each masked one
  RowTiling row_tiling;
  Divisor n_tiles;
  int k_tiles;
  int k_shift;    // a part of K starts at a multiple of 1 << this many K tiles
  int wave;       // tiles that run at once
  int multicast;  // 1 or 2
  Divisor split_k;

  // A dense GEMM walks along N with one rasterisation group of M tiles at a time.
  int m_tiles;         // that have rows
  int padded_m_tiles;  // a multiple of `multicast`
  Divisor raster, raster_area, last_raster;

  // All but `wave`, which depends on the device. `channels` is I if a tile has a half of gate and a half of
  // up, and otherwise 0.
  static GemmSchedule of(const GemmProblem& problem, const Tiling& tiling, int channels) {
    const auto rows = static_cast<int>(problem.a.rows);
    const auto n_tiles =
        static_cast<int>(channels > 0 ? ceil_div(channels, kHalfN) : ceil_div(problem.b.rows, tiling.tile_n));
    const RowTiling row_tiling = RowTiling::of(tiling.tile_m);
    const int m_tiles = row_tiling.tiles_for(rows);
    const int padded_m_tiles = round_up(m_tiles, tiling.multicast);
    const int raster = std::min(round_up(tiling.raster, tiling.multicast), padded_m_tiles);
    return {.groups = static_cast<int>(problem.b.groups),
            .rows = rows,
            .row_tiling = row_tiling,
            .n_tiles = Divisor::of(n_tiles),
            .k_tiles = static_cast<int>(ceil_div(problem.b.cols, kTileK)),
            .k_shift = tiling.k_shift,
            .wave = 0,
            .multicast = tiling.multicast,
            .split_k = Divisor::of(tiling.split_k),
            .m_tiles = m_tiles,
            .padded_m_tiles = padded_m_tiles,
            .raster = Divisor::of(raster),
            .raster_area = Divisor::of(raster * n_tiles),
            .last_raster = Divisor::of((padded_m_tiles - 1) % raster + 1)};
  }

  [[nodiscard]] NG_HOST_DEVICE int first_tile(int cta) const {
    return split_k.quotient(cta >> (multicast - 1)) * multicast + (cta & (multicast - 1));
  }

  [[nodiscard]] NG_HOST_DEVICE KRange k_range(int cta) const {
    const int member = cta >> (multicast - 1);
    const int part = member - split_k.quotient(member) * split_k.value;
    const int runs = ((k_tiles - 1) >> k_shift) + 1;
    const auto start_of = [&](int index) {
      return least(split_k.quotient(index * runs) << k_shift, k_tiles);
    };
    return {part, start_of(part), start_of(part + 1) - start_of(part)};
  }

  [[nodiscard]] NG_HOST_DEVICE int dense_tiles() const { return padded_m_tiles * n_tiles.value; }

  // The tile that pads the last multicast has no positive row count.
  [[nodiscard]] NG_HOST_DEVICE TilePlace dense_tile(int index) const {
    const int raster_begin = raster_area.quotient(index) * raster.value;
    const int in_raster = index - raster_begin * n_tiles.value;
    const Divisor tiles = raster_begin + raster.value > padded_m_tiles ? last_raster : raster;
    TilePlace tile{};
    tile.n_tile = tiles.quotient(in_raster);
    row_tiling.place(tile, raster_begin + in_raster - tile.n_tile * tiles.value, m_tiles, 0, rows);
    return tile;
  }
};

}  // namespace ng
