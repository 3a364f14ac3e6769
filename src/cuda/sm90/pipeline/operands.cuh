// The producer that fills the stages: weights by TMA, and tokens by TMA or, where they are gathered, by
// cp.async.
#pragma once

#include "cuda/parts/gemm.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

// The weight rows of a tile: two runs, which are gate and up (gate twice, if there is no up), or else follow
// each other.
struct WeightRows {
  int group;
  int first[2];
  int run, step;  // rows in each, and from one to the next
  int last;       // of the group

  template <class Config>
  __device__ __forceinline__ static WeightRows of(const gpu::Gemm& gemm, int group, int n_tile) {
    constexpr int kRun = Config::kTileN / 2;
    const bool gated = Config::has(kGated) && gemm.epilogue.gated();
    const int step = Config::has(kGated) ? gemm.epilogue.channel_step : 1;
    const int first = n_tile * (gated ? kHalfN * step : Config::kTileN);
    return {group, {first, first + (gated ? gemm.epilogue.up_offset : kRun)}, kRun, step, gemm.n - 1};
  }

  // Of a GEMM that is not gated.
  __device__ __forceinline__ void next_tile() {
    first[0] += 2 * run;
    first[1] += 2 * run;
  }

  __device__ __forceinline__ int in_run(int which, int row) const {
    return min(first[which] + row * step, last);
  }
  __device__ __forceinline__ int at(int row) const {
    return row < run ? in_run(0, row) : in_run(1, row - run);
  }
};

template <class Config>
struct WeightLoader {
  static constexpr int kBytes = Config::kTileN * Config::kRowBytes;  // of a stage; the tokens follow

  const CUtensorMap* map;
  WeightRows rows;
  int bytes;               // that arrive in a stage
  bool by_runs;            // the map's box is one run, not the whole tile
  bool multicast;          // two CTAs each fetch one run for both
  uint16_t partners;       // their bits in the cluster
  bool must_last;          // in L2
  bool straddles = false;  // long rows start inside cache lines

  __device__ __forceinline__ void load(const Stage& stage, int k_tile) const {
    // L2 fetches 256 bytes of a row at once, for two or four stages. Amid other traffic an evict-first line
    // is gone within a microsecond, and the later stages would fetch it again.
    auto policy = must_last || Config::kRowBytes < 128 ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
    // A row's first line holds the end of the row before, which is needed a whole tile later.
    if (Config::kGroupScaled && straddles && k_tile == 0) policy = ptx::L2Policy::kEvictLast;
    const uint32_t to = stage.address();
    const int x = k_tile * Config::kRowBytes;
    if (multicast) {
      const bool second = blockIdx.x % 2 != 0;
      return ptx::cp_async_bulk_tensor_multicast(to + (second ? kBytes / 2 : 0), map, x,
                                                 second ? rows.first[1] : rows.first[0], rows.group,
                                                 stage.full(), partners, policy);
    }
    ptx::cp_async_bulk_tensor(to, map, x, rows.first[0], rows.group, stage.full(), policy);
    if (by_runs)
      ptx::cp_async_bulk_tensor(to + kBytes / 2, map, x, rows.first[1], rows.group, stage.full(), policy);
  }
};

// Consecutive tokens. One thread then runs a tile's whole loop, which keeps it short.
struct TmaTokens {
  static constexpr bool kWholeWarp = false;
  static constexpr int kStageArrivals = 1;

  const CUtensorMap* map;
  int group, first_row;
  bool exist;  // not in the tile that pads a multicast
  int box_rows;

  // Of a panel.
  __device__ __forceinline__ int tma_bytes() const { return exist ? box_rows * kTokenBytes : 0; }

  template <int kPanels>
  __device__ __forceinline__ void load(const Stage& stage, int offset, int k_tile) const {
    if (!exist) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::cp_async_bulk_tensor(stage.address() + offset + panel * 16 * stage.layout.panel_sixteenths, map,
                                (k_tile * kPanels + panel) * kTokenBytes, first_row, group, stage.full(),
                                ptx::L2Policy::kNormal);
    }
  }
};

// The same in a kernel whose other tiles gather, so that its stages count every lane.
struct TmaAmongGathered : TmaTokens {
  static constexpr bool kWholeWarp = true;

  template <int kPanels>
  __device__ __forceinline__ void load(const Stage& stage, int offset, int k_tile) const {
    if (ptx::elect_sync()) TmaTokens::load<kPanels>(stage, offset, k_tile);
    ptx::cp_async_mbarrier_arrive(stage.full());
  }
};

// TMA cannot gather, so eight lanes copy each row and swizzle it by hand, four rows at a time. The loop has
// no multiplication: one for each copy would compete with promotion, and cost a layer 7%. Rows past the
// tile's last keep whatever the stage held: they only reach accumulators that nobody stores.
class GatheredTokens {
 public:
  static constexpr bool kWholeWarp = true;
  static constexpr int kStageArrivals = 1 + gpu::kLanes;  // the expected bytes, and each lane's copies
  static constexpr int tma_bytes() { return 0; }

  // Each row's offset in the source. Of every 16, the four that a lane copies lie together.
  struct alignas(16) Offsets {
    uint32_t of_row[kMaxTileM];
  };

  // source_row(row) is a tile row's place in `source`. `offsets` is shared memory of this warp's own.
  template <class SourceRow>
  __device__ __forceinline__ GatheredTokens(const gpu::GroupRows& source, int rows, SourceRow source_row,
                                            Offsets& offsets)
      : rows_(rows) {
    for (int row = lane_index(); row < rows; row += gpu::kLanes)
      offsets.of_row[(row & -kStepM) + row % 4 * 4 + row / 4 % 4] = source_row(row) * source.row_bytes;
    __syncwarp();
    const int own_row = lane_index() / 8, chunk = lane_index() % 8;
    offsets_ = reinterpret_cast<const uint4*>(offsets.of_row) + own_row;
    own_last_rows_ = rows % kStepM - own_row;
    in_stage_ = own_row * kTokenBytes + (chunk ^ own_row) * 16;
    start_ = source.data + chunk * 16;
  }

  template <int kPanels>
  __device__ __forceinline__ void load(const Stage& stage, int offset, int k_tile) const {
    const uint8_t* from = start_ + k_tile * kPanels * kTokenBytes;
    uint32_t even = stage.address() + offset + in_stage_, odd = even ^ 64;  // by the swizzle, four rows later
    asm("" : "+l"(from), "+r"(odd));  // or each copy would work them out again
    const auto copy = [&](int first, uint4 four, int own_rows) {
      const uint32_t own[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4 * kPanels; ++i) {
        const int row = i / kPanels * 4, panel = i % kPanels;
        if (row < own_rows)
          ptx::cp_async_16((row % 8 == 0 ? even : odd) + panel * 16 * stage.layout.panel_sixteenths +
                               (first + row) * kTokenBytes,
                           from + own[row / 4] + panel * kTokenBytes);
      }
    };
#pragma unroll
    for (int first = 0; first + 2 * kStepM <= kMaxTileM; first += 2 * kStepM) {
      if (first + 2 * kStepM > rows_) break;
      const uint4 low = offsets_[first / 4], high = offsets_[(first + kStepM) / 4];
      copy(first, low, kStepM);
      copy(first + kStepM, high, kStepM);
    }
    if (const int first = rows_ & -(2 * kStepM); (rows_ & kStepM) != 0)
      copy(first, offsets_[first / 4], kStepM);
    if (const int first = rows_ & -kStepM; first < rows_) copy(first, offsets_[first / 4], own_last_rows_);
    // wgmma reads the rows on the strength of this barrier, with no proxy fence. PTX promises that the
    // arrival follows the copies' completion, and so the bytes are in shared memory, which wgmma reads
    // through no cache. PTX's model would still ask for a fence in each consumer, for each K tile. CUTLASS's
    // cp.async main loop for Hopper omits it too.
    ptx::cp_async_mbarrier_arrive(stage.full());
  }

 private:
  const uint4* offsets_;
  int rows_, own_last_rows_;
  uint32_t in_stage_;
  const uint8_t* start_;
};

// When a tile's K tiles are loaded.
struct Pace {
  int first, end;
  int burst = 1;  // stages at a time, so that L2 need not keep the rest of a fetch
  // Whether the first load makes the dependency wait, and K tile `trigger` lets the next kernel start.
  bool with_pdl = false;
  int trigger = 0;
};

template <class Config, class Tokens>
__device__ __forceinline__ void fill_stages(ProducerStage& stage, const WeightLoader<Config>& weights,
                                            Tokens& tokens, Pace pace) {
#pragma unroll 1
  for (int k_tile = pace.first; k_tile < pace.end; ++k_tile, stage.advance()) {
    if (pace.with_pdl && k_tile == pace.trigger) ptx::griddepcontrol_launch_dependents();
    if (pace.burst > 1 && (k_tile & (pace.burst - 1)) == 0) {
      Stage last = stage;
      last.advance_within_lap(min(pace.burst, pace.end - k_tile) - 1);
      last.wait_empty();
    }
    stage.wait_empty();
    if (!Tokens::kWholeWarp || ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(stage.full(), weights.bytes + Config::kPanels * tokens.tma_bytes());
      if (pace.with_pdl && k_tile == pace.first)
        ptx::griddepcontrol_wait();  // so late that the load follows at once
      weights.load(stage, k_tile);
    }
    tokens.template load<Config::kPanels>(stage, weights.kBytes, k_tile);
  }
}

// By the whole warp.
template <class Config, class Tokens>
__device__ __forceinline__ void load_operands(ProducerStage& stage, const WeightLoader<Config>& weights,
                                              Tokens tokens, Pace pace) {
  if constexpr (Tokens::kWholeWarp) {
    fill_stages(stage, weights, tokens, pace);
  } else {
    if (ptx::elect_sync()) {
      ProducerStage own = stage;
      fill_stages(own, weights, tokens, pace);
    }
    stage.skip(pace.end - pace.first);
  }
}

}  // namespace ng::sm90
