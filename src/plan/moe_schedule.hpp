// The order in which an MoE layer's work is handed out. Blocks draw tickets from one counter, and this file
// says what each ticket means. Work waits only for earlier tickets, which running blocks hold, so any number
// of resident blocks finishes the layer.
//
//   up tiles, expert by expert | down slab 0 | down slab 1, with combine 0 inside | ... | the last combines
#pragma once

#include "plan/row_tiles.hpp"

namespace ng {

enum class WorkKind : int {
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
  int first_row;  // among the pairs sorted by expert; for kCombine, among the tokens
  int rows;
  int column;  // in tiles
  int stages;  // of the pipeline: blocks of K, or runs of tokens
  int place;   // of `column` in the ring
  Condition input;
  int finished;  // the counter to raise afterwards
  int slab;
  bool shares_weights;  // with another row tile
};

struct MoeSchedule {
  int tokens, experts;
  int width;  // the most rows in a tile
  int up_columns, up_k_blocks;
  int down_columns;
  int slab_columns, slabs;
  int ring;             // slabs of expert outputs that exist at once
  int combine_delay;    // down tickets between a slab's last and its combine's first, so that it rarely waits
  int combine_spread;   // down tickets that a slab's combines are mixed into
  int stage_tokens;     // that the combine sums in one pipeline stage
  int combine_stages;   // per ticket
  int column_combines;  // tickets per column

  // Counters that many blocks poll keep apart.
  static constexpr int kCounterGap = 32;
  static constexpr int kTicketCounter = 0;
  static constexpr int kAllUpCounter = kCounterGap;
  [[nodiscard]] NG_HOST_DEVICE static int up_counter(int expert) { return 2 * kCounterGap + expert; }
  [[nodiscard]] NG_HOST_DEVICE int down_counter(int slab) const {
    return up_counter(experts) + kCounterGap * slab;
  }
  [[nodiscard]] NG_HOST_DEVICE int combine_counter(int slab) const {
    return down_counter(slab) + kCounterGap / 2;
  }
  [[nodiscard]] NG_HOST_DEVICE int counter_count() const { return down_counter(slabs); }

  [[nodiscard]] NG_HOST_DEVICE int up_tickets(int row_tiles) const { return row_tiles * up_columns; }
  [[nodiscard]] NG_HOST_DEVICE int slab_combines() const { return column_combines * slab_columns; }

  // A down tile may write its place in the ring once the slab that had it before is combined.
  [[nodiscard]] NG_HOST_DEVICE Condition ring_is_free(int slab) const {
    return slab < ring ? Condition{0, 0} : Condition{combine_counter(slab - ring), slab_combines()};
  }

  // `find_expert(t)` returns the expert that owns row tile t.
  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work work(int ticket, const GroupTable& table, FindExpert find_expert) const {
    const int row_tiles = table.tile_begin[experts];
    if (ticket < up_tickets(row_tiles)) return up_work(ticket, table, find_expert);
    ticket -= up_tickets(row_tiles);

    // After `delay` down tickets beyond a slab's last, its combines are mixed evenly into the next `spread`.
    // All of them precede the slab that reuses their place in the ring.
    const int slab_tiles = row_tiles * slab_columns;
    const int down_tiles = row_tiles * down_columns;
    const int delay = least(combine_delay, (ring - 1) * slab_tiles);
    const int first_mixed = slab_tiles + delay;
    if (ticket < least(first_mixed, down_tiles)) return down_work(ticket, slab_tiles, table, find_expert);
    if (down_tiles <= first_mixed) return combine_work(ticket - down_tiles, row_tiles);

    const int period = slab_tiles + slab_combines();
    const int round = quotient(ticket - first_mixed, period);
    const int in_round = ticket - first_mixed - round * period;
    const int round_begin = first_mixed + round * slab_tiles;
    if (round_begin >= down_tiles) return combine_work(ticket - down_tiles, row_tiles);
    const int round_tiles = least(slab_tiles, down_tiles - round_begin);
    if (in_round >= round_tiles + slab_combines()) return combine_work(ticket - down_tiles, row_tiles);

    const int mixed =
        least(least(combine_spread, round_tiles), (ring - 1) * slab_tiles - delay) + slab_combines();
    const int combines = combines_among(in_round, mixed);
    if (combines_among(in_round + 1, mixed) > combines)
      return combine_work(round * slab_combines() + combines, row_tiles);
    return down_work(round_begin + in_round - combines, slab_tiles, table, find_expert);
  }

 private:
  // How many of the first `count` of `mixed` tickets are combines. Each further ticket adds at most one.
  [[nodiscard]] NG_HOST_DEVICE int combines_among(int count, int mixed) const {
    if (count >= mixed) return slab_combines();
    if (mixed == slab_combines()) return count;
    return quotient(count * slab_combines(), mixed);
  }

  [[nodiscard]] NG_HOST_DEVICE int columns_of(int slab) const {
    return least(slab_columns, down_columns - slab * slab_columns);
  }
  [[nodiscard]] NG_HOST_DEVICE int place_of(int slab) const {
    return (slab - quotient(slab, ring) * ring) * slab_columns;
  }

  // Fills in tile `index` of row tiles x `columns`. Returns how many row tiles its expert has.
  template <class FindExpert>
  NG_HOST_DEVICE int locate(Work& work, int index, int columns, const GroupTable& table,
                            FindExpert find_expert) const {
    const RowTile tile = locate_tile(index, columns, width, table, find_expert);
    work.expert = tile.group;
    work.first_row = tile.first_row;
    work.rows = tile.rows;
    work.column = tile.column;
    work.shares_weights = tile.shares_weights;
    return table.tile_begin[tile.group + 1] - table.tile_begin[tile.group];
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work up_work(int ticket, const GroupTable& table,
                                            FindExpert find_expert) const {
    Work work{};
    work.kind = WorkKind::kUp;
    locate(work, ticket, up_columns, table, find_expert);
    work.stages = up_k_blocks;
    work.finished = up_counter(work.expert);
    return work;
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work down_work(int index, int slab_tiles, const GroupTable& table,
                                              FindExpert find_expert) const {
    Work work{};
    work.kind = WorkKind::kDown;
    work.slab = quotient(index, slab_tiles);
    const int tiles = locate(work, index - work.slab * slab_tiles, columns_of(work.slab), table, find_expert);
    work.place = place_of(work.slab) + work.column;
    work.column += work.slab * slab_columns;
    work.stages = up_columns;
    work.input = {up_counter(work.expert), tiles * up_columns};
    work.finished = down_counter(work.slab);
    return work;
  }

  [[nodiscard]] NG_HOST_DEVICE Work combine_work(int index, int row_tiles) const {
    Work work{};
    work.column = quotient(index, column_combines);
    work.kind = work.column < down_columns ? WorkKind::kCombine : WorkKind::kStop;
    work.slab = quotient(work.column, slab_columns);
    work.first_row = (index - work.column * column_combines) * combine_stages * stage_tokens;
    work.rows = least(combine_stages * stage_tokens, tokens - work.first_row);
    work.stages = quotient(work.rows - 1, stage_tokens) + 1;
    work.place = place_of(work.slab) + work.column - work.slab * slab_columns;
    work.input = {down_counter(work.slab), row_tiles * columns_of(work.slab)};
    work.finished = combine_counter(work.slab);
    return work;
  }
};

}  // namespace ng
