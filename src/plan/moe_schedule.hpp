// The order in which an MoE layer's work is handed out. CTAs draw tickets from one counter, and this file
// says what each ticket means. Work waits only for earlier tickets, which running CTAs hold, so any number
// of resident CTAs finishes the layer.
//
//   up tiles, expert by expert | down slab 0 | down slab 1, with combine 0 inside | ... | the last combines
#pragma once

#include "plan/tiles.hpp"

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
  int expert;     // for kCombine, the index of its tokens' LivePairs
  int first_row;  // among the pairs sorted by expert; for kCombine, among the tokens
  int rows;
  int n_tile, n_tiles;  // an up ticket has one
  int stages;           // of the pipeline, for each: K tiles, or a combine's groups of tokens
  int place;            // of `n_tile` in the ring
  int live_pairs;       // which is how many rows each place has
  Condition input;
  Condition room;  // for a down tile's outputs
  int finished;    // the counter to raise afterwards
  int slab;
  bool shares_weights;  // with another M tile
};

struct MoeSchedule {
  int tokens, experts;
  int lead_expert;  // whose up tiles go first: a shared expert's are the longest
  RowTiling row_tiling;
  Divisor up_n_tiles;
  int up_k_tiles, down_n_tiles;
  int slabs;
  Divisor slab_n_tiles;
  int run;  // N tiles in a down ticket, unless its slab ends first
  Divisor slab_runs, last_slab_runs;
  Divisor ring;        // slabs of expert outputs that exist at once
  int combine_delay;   // down tickets between a slab's last and its combine's first, so that it rarely waits
  int combine_spread;  // down tickets that a slab's combines are mixed into
  Divisor stage_tokens;       // that the combine sums in one pipeline stage
  int combine_stages;         // per ticket
  int combine_run;            // N tiles in a combine ticket, unless its slab ends first
  Divisor slab_combine_runs;  // of those N tiles, in a slab
  Divisor run_combines;       // tickets that share out the tokens of one run

  // Counters that many CTAs poll keep apart.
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

  [[nodiscard]] NG_HOST_DEVICE int up_tickets(int m_tiles) const { return m_tiles * up_n_tiles.value; }
  [[nodiscard]] NG_HOST_DEVICE int slab_combines() const {
    return run_combines.value * slab_combine_runs.value;
  }

  // A down tile may write its place in the ring once the slab that had it before is combined.
  [[nodiscard]] NG_HOST_DEVICE Condition ring_is_free(int slab) const {
    return slab < ring.value ? Condition{0, 0}
                             : Condition{combine_counter(slab - ring.value), slab_combines()};
  }

  // `find_expert(t)` returns the expert that owns M tile t.
  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work work(int ticket, const GroupTable& table, FindExpert find_expert) const {
    const int m_tiles = table.tile_begin[experts];
    if (ticket < up_tickets(m_tiles)) return up_work(ticket, table, find_expert);
    ticket -= up_tickets(m_tiles);

    // After `delay` down tickets beyond a slab's last, its combines are mixed evenly into the next `spread`.
    // All of them precede the slab that reuses their place in the ring.
    const int slab_tickets = m_tiles * slab_runs.value;
    const int down_tickets = (slabs - 1) * slab_tickets + m_tiles * last_slab_runs.value;
    const int delay = least(combine_delay, (ring.value - 1) * slab_tickets);
    const int first_mixed = slab_tickets + delay;
    if (ticket < least(first_mixed, down_tickets)) return down_work(ticket, slab_tickets, table, find_expert);
    if (down_tickets <= first_mixed) return combine_work(ticket - down_tickets, table);

    const int period = slab_tickets + slab_combines();
    const int round = (ticket - first_mixed) / period;
    const int in_round = ticket - first_mixed - round * period;
    const int round_begin = first_mixed + round * slab_tickets;
    if (round_begin >= down_tickets) return combine_work(ticket - down_tickets, table);
    const int round_tickets = least(slab_tickets, down_tickets - round_begin);
    if (in_round >= round_tickets + slab_combines()) return combine_work(ticket - down_tickets, table);

    const int mixed = least(least(combine_spread, round_tickets), (ring.value - 1) * slab_tickets - delay) +
                      slab_combines();
    const int combines = combines_among(in_round, mixed);
    if (combines_among(in_round + 1, mixed) > combines)
      return combine_work(round * slab_combines() + combines, table);
    return down_work(round_begin + in_round - combines, slab_tickets, table, find_expert);
  }

 private:
  // How many of the first `count` of `mixed` tickets are combines. Each further ticket adds at most one.
  [[nodiscard]] NG_HOST_DEVICE int combines_among(int count, int mixed) const {
    if (count >= mixed) return slab_combines();
    if (mixed == slab_combines()) return count;
    return count * slab_combines() / mixed;
  }

  [[nodiscard]] NG_HOST_DEVICE Divisor runs_of(int slab) const {
    return slab + 1 < slabs ? slab_runs : last_slab_runs;
  }
  [[nodiscard]] NG_HOST_DEVICE int place_of(int slab) const {
    return (slab - ring.quotient(slab) * ring.value) * slab_n_tiles.value;
  }

  // Fills in tile `index` of M tiles x `n_tiles`. Returns how many M tiles its expert has.
  template <class FindExpert>
  NG_HOST_DEVICE int locate(Work& work, int index, Divisor n_tiles, const GroupTable& table,
                            FindExpert find_expert) const {
    const TilePlace tile = row_tiling.locate(index, n_tiles, table, find_expert);
    work.expert = tile.group;
    work.first_row = tile.first_row;
    work.rows = tile.rows;
    work.n_tile = tile.n_tile;
    work.shares_weights = tile.shares_weights;
    return table.tile_begin[tile.group + 1] - table.tile_begin[tile.group];
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work up_work(int ticket, const GroupTable& table,
                                            FindExpert find_expert) const {
    Work work{};
    work.kind = WorkKind::kUp;
    work.n_tiles = 1;
    const int index = ticket + up_tickets(table.tile_begin[lead_expert]),
              all = up_tickets(table.tile_begin[experts]);
    locate(work, index < all ? index : index - all, up_n_tiles, table, find_expert);
    work.stages = up_k_tiles;
    work.finished = up_counter(work.expert);
    return work;
  }

  template <class FindExpert>
  [[nodiscard]] NG_HOST_DEVICE Work down_work(int index, int slab_tickets, const GroupTable& table,
                                              FindExpert find_expert) const {
    Work work{};
    work.kind = WorkKind::kDown;
    work.slab = index < slab_tickets ? 0 : index / slab_tickets;
    const int tiles = locate(work, index - work.slab * slab_tickets, runs_of(work.slab), table, find_expert);
    work.n_tile *= run;
    work.n_tiles =
        least(run, least(slab_n_tiles.value, down_n_tiles - work.slab * slab_n_tiles.value) - work.n_tile);
    work.place = place_of(work.slab) + work.n_tile;
    work.n_tile += work.slab * slab_n_tiles.value;
    work.stages = up_n_tiles.value;
    work.input = {up_counter(work.expert), tiles * up_n_tiles.value};
    work.room = ring_is_free(work.slab);
    work.live_pairs = table.row_begin[experts];
    work.finished = down_counter(work.slab);
    return work;
  }

  [[nodiscard]] NG_HOST_DEVICE Work combine_work(int index, const GroupTable& table) const {
    Work work{};
    const int run_index = run_combines.quotient(index);
    work.slab = slab_combine_runs.quotient(run_index);
    const int in_slab = (run_index - work.slab * slab_combine_runs.value) * combine_run;
    work.n_tile = work.slab * slab_n_tiles.value + in_slab;
    work.n_tiles = least(combine_run, least(slab_n_tiles.value - in_slab, down_n_tiles - work.n_tile));
    work.kind = work.n_tile < down_n_tiles ? WorkKind::kCombine : WorkKind::kStop;
    work.expert = index - run_index * run_combines.value;
    work.first_row = work.expert * combine_stages * stage_tokens.value;
    work.rows = least(combine_stages * stage_tokens.value, tokens - work.first_row);
    work.stages = stage_tokens.quotient(work.rows - 1) + 1;
    work.place = place_of(work.slab) + in_slab;
    work.input = {down_counter(work.slab), table.tile_begin[experts] * runs_of(work.slab).value};
    work.live_pairs = table.row_begin[experts];
    work.finished = combine_counter(work.slab);
    return work;
  }
};

}  // namespace ng
