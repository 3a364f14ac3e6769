// The order in which an MoE layer's work is handed out. Blocks draw tickets from one counter, and this file
// says what each ticket means. Work waits only for earlier tickets, which running blocks hold, so any number
// of resident blocks finishes the layer.
//
//   up tiles, expert by expert | down slab 0 | down slab 1, with combine 0 inside | ... | the last combines
#pragma once

#include "core/arithmetic.hpp"

namespace ng {

inline constexpr int kTileColumns = 256;  // weight rows per tile: 128 gate and 128 up, or 256 of down
inline constexpr int kRowStep = 16;       // an expert's rows are cut into tiles at multiples of this
inline constexpr int kBandTiles = 16;     // row tiles that walk an expert's weights together, sharing them in L2

enum class WorkKind : int {
  kUpPart,   // a share of an up tile's K, left in FP32 for the tile's kUp
  kUp,       // gate and up, activation, quantisation
  kDown,     // one expert's output for some rows and columns, left in the ring
  kCombine,  // the weighted sum of some tokens' expert outputs
  kStop,
};

// Holds once counters[counter] has reached `target`.
struct Condition {
  int counter;
  int target;
};

struct alignas(16) Work {
  WorkKind kind;
  int expert;
  int first_row;  // among the pairs sorted by expert; for kCombine, the first (column, token) unit of its slab
  int rows;
  int column;  // in tiles; for kCombine, the slab's first
  int k_begin, k_end;
  int place;  // up: its slot among the split sums; otherwise `column`'s place in the ring
  Condition input;
  int finished;  // the counter to raise afterwards
  int slab;
};

// Where each expert's rows and row tiles begin; both have experts + 1 entries.
struct ExpertTable {
  const int* row_begin;
  const int* tile_begin;
};

struct MoeSchedule {
  int tokens, experts;
  int width;  // the most rows in a tile
  int up_columns, up_k_blocks, splits;
  int down_columns, down_k_blocks;
  int slab_columns, slabs;
  int ring;           // slabs of expert outputs that exist at once
  int combine_delay;  // down tickets between a slab's last and its combine's first, so that it rarely waits
  int combine_units;  // per ticket
  int slab_combines;  // tickets per whole slab

  // Counters that many blocks poll keep apart.
  static constexpr int kCounterGap = 32;
  static constexpr int kTicketCounter = 0;
  static constexpr int kAllUpCounter = kCounterGap;
  [[nodiscard]] NG_HOST_DEVICE static int up_counter(int expert) { return 2 * kCounterGap + expert; }
  [[nodiscard]] NG_HOST_DEVICE int down_counter(int slab) const { return up_counter(experts) + kCounterGap * slab; }
  [[nodiscard]] NG_HOST_DEVICE int combine_counter(int slab) const { return down_counter(slab) + kCounterGap / 2; }
  [[nodiscard]] NG_HOST_DEVICE int split_counter(int up_tile) const { return down_counter(slabs) + up_tile; }

  [[nodiscard]] NG_HOST_DEVICE int up_tickets(int row_tiles) const { return row_tiles * up_columns * splits; }

  // A down tile may write its place in the ring once the slab that had it before is combined.
  [[nodiscard]] NG_HOST_DEVICE Condition ring_is_free(int slab) const {
    return slab < ring ? Condition{0, 0} : Condition{combine_counter(slab - ring), slab_combines};
  }

  // `find_expert(t)` returns the expert that owns row tile t.
  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work work(int ticket, const ExpertTable& table, FindExpert find_expert) const {
    const int row_tiles = table.tile_begin[experts];
    if (ticket < up_tickets(row_tiles)) return up_work(ticket, table, find_expert);
    ticket -= up_tickets(row_tiles);

    const int slab_tiles = row_tiles * slab_columns;
    const int down_tiles = row_tiles * down_columns;
    const int delay = least(combine_delay, (ring - 1) * slab_tiles);
    const int early_slabs = down_tiles > delay ? quotient(down_tiles - delay, slab_tiles) : 0;
    if (ticket >= down_tiles + early_slabs * slab_combines) return combine_work(ticket - down_tiles, row_tiles);

    const int period = slab_tiles + slab_combines;
    const int rounds = ticket < delay ? 0 : quotient(ticket - delay, period);
    const int into_combine = ticket - delay - rounds * period - slab_tiles;
    if (into_combine >= 0) return combine_work(rounds * slab_combines + into_combine, row_tiles);
    return down_work(ticket - rounds * slab_combines, slab_tiles, table, find_expert);
  }

 private:
  NG_HOST_DEVICE static int least(int a, int b) { return a < b ? a : b; }

  // Division is slow on a GPU, and a decode step mostly has these two easy cases.
  NG_HOST_DEVICE static int quotient(int value, int divisor) {
    if (divisor == 1) return value;
    return value < divisor ? 0 : static_cast<int>(static_cast<unsigned>(value) / static_cast<unsigned>(divisor));
  }

  [[nodiscard]] NG_HOST_DEVICE int columns_of(int slab) const {
    return least(slab_columns, down_columns - slab * slab_columns);
  }
  [[nodiscard]] NG_HOST_DEVICE int place_of(int slab) const {
    return (slab - quotient(slab, ring) * ring) * slab_columns;
  }

  // Fills in the expert, rows and column of tile `index` of row tiles x `columns`; returns the expert's row tiles.
  template <class FindExpert>
  NG_HOST_DEVICE static int locate(Work& work, int index, int columns, const ExpertTable& table,
                                   FindExpert find_expert) {
    const int some_row_tile = quotient(index, columns);
    work.expert = find_expert(some_row_tile);
    const int first_tile = table.tile_begin[work.expert];
    const int tiles = table.tile_begin[work.expert + 1] - first_tile;
    const int band_begin = (some_row_tile - first_tile) & -kBandTiles;
    const int band_tiles = least(kBandTiles, tiles - band_begin);
    const int in_band = index - (first_tile + band_begin) * columns;
    work.column = quotient(in_band, band_tiles);
    const int tile = band_begin + in_band - work.column * band_tiles;

    // An expert's tiles are as even as kRowStep allows.
    const int rows = table.row_begin[work.expert + 1] - table.row_begin[work.expert];
    const int steps = ceil_div(rows, kRowStep);
    const int steps_each = quotient(steps, tiles);
    const int longer_tiles = steps - steps_each * tiles;
    const int begin = (tile * steps_each + least(tile, longer_tiles)) * kRowStep;
    work.first_row = table.row_begin[work.expert] + begin;
    work.rows = least(rows - begin, (steps_each + (tile < longer_tiles ? 1 : 0)) * kRowStep);
    return tiles;
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work up_work(int ticket, const ExpertTable& table, FindExpert find_expert) const {
    const int tile = quotient(ticket, splits);
    const int split = ticket - tile * splits;
    Work work{};
    locate(work, tile, up_columns, table, find_expert);
    work.k_begin = quotient(up_k_blocks * split, splits);
    work.k_end = quotient(up_k_blocks * (split + 1), splits);
    work.place = ticket - tile;
    const bool last = split == splits - 1;
    work.kind = last ? WorkKind::kUp : WorkKind::kUpPart;
    work.input = {split_counter(tile), last ? split : 0};
    work.finished = last ? up_counter(work.expert) : split_counter(tile);
    return work;
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work down_work(int index, int slab_tiles, const ExpertTable& table,
                                              FindExpert find_expert) const {
    Work work{};
    work.kind = WorkKind::kDown;
    work.slab = quotient(index, slab_tiles);
    const int tiles = locate(work, index - work.slab * slab_tiles, columns_of(work.slab), table, find_expert);
    work.place = place_of(work.slab) + work.column;
    work.column += work.slab * slab_columns;
    work.k_end = down_k_blocks;
    work.input = {up_counter(work.expert), tiles * up_columns};
    work.finished = down_counter(work.slab);
    return work;
  }

  [[nodiscard]] NG_HOST_DEVICE Work combine_work(int index, int row_tiles) const {
    Work work{};
    work.slab = quotient(index, slab_combines);
    work.first_row = (index - work.slab * slab_combines) * combine_units;
    work.rows = least(combine_units, columns_of(work.slab) * tokens - work.first_row);
    work.kind = work.rows > 0 ? WorkKind::kCombine : WorkKind::kStop;
    work.column = work.slab * slab_columns;
    work.place = place_of(work.slab);
    work.input = {down_counter(work.slab), row_tiles * columns_of(work.slab)};
    work.finished = combine_counter(work.slab);
    return work;
  }
};

}  // namespace ng
