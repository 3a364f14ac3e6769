// Sorting a pass's pairs by expert, for the prepare kernel. It leaves the table of experts, each live pair's
// row and rank, and the first rank of each combine ticket. The order inside an expert varies from run to run;
// no result depends on it.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu::prepare {

inline constexpr int kThreads = 512, kWarps = kThreads / kLanes;
inline constexpr int kExpertsPerThread = kMaxExperts / kThreads;

// `rank` is that of the first of kThreads consecutive pairs, and becomes that of the next. Returns the rank
// of the thread's own. `warp_counts` has each warp's live pairs.
__device__ __forceinline__ int take_ranks(int& rank, const int* warp_counts, unsigned live_lanes) {
  const int thread = static_cast<int>(thread_index()), lane = thread % kLanes;
  const int count = lane < kWarps ? warp_counts[lane] : 0;
  const int own = rank + __reduce_add_sync(kWholeWarp, lane < thread / kLanes ? count : 0) +
                  __popc(live_lanes & ((1U << lane) - 1));
  rank += __reduce_add_sync(kWholeWarp, count);
  return own;
}

__device__ __forceinline__ void note_first_rank(const PrepareParams& params, int pair, int rank) {
  const int list = params.list_pairs.quotient(pair);
  if (pair == list * params.list_pairs.value) params.moe.live_pairs[list].first_rank = rank;
}

// ---- Few pairs, by one CTA. The time goes on fetching instructions, so nothing is unrolled, and each id is
// read once.

inline constexpr int kFewPairs = 5 * kThreads;

__device__ __forceinline__ void sort_few_pairs(const PrepareParams& params, bool real) {
  static_assert(kExpertsPerThread == 2);
  __shared__ __align__(8) int rows[kMaxExperts];  // of each expert; later, those before it
  __shared__ int places[kFewPairs];               // the expert in the high half and the row within it, or -1
  __shared__ int warp_counts[kFewPairs / kLanes], warp_sums[kWarps];
  const PreparedPass& moe = params.moe;
  const View& ids = params.inputs.ids;
  const int thread = static_cast<int>(threadIdx.x), lane = own_lane();
  const int experts = moe.schedule.experts, pairs = real ? moe.schedule.tokens * moe.top_k.value : 0;
  int2& own_rows = reinterpret_cast<int2*>(rows)[thread];
  __syncthreads();  // an earlier turn has finished with them
  own_rows = {};
  __syncthreads();

#pragma unroll 1
  for (int pair = thread; pair - thread < max(pairs, 1); pair += kThreads) {
    const int expert =
        expert_of(params.inputs, pair < pairs ? load_integer(ids, pair_offset(moe.top_k, ids, pair)) : -1);
    places[pair] = expert >= 0 ? expert << 16 | atomicAdd(rows + expert, 1) : -1;
    warp_counts[pair / kLanes] = __popc(__ballot_sync(kWholeWarp, expert >= 0));
  }
  __syncthreads();

  // M tiles in the high half, and rows in the low.
  const auto with_tiles = [&](int count) { return moe.schedule.row_tiling.tiles_for(count) << 16 | count; };
  const int first = with_tiles(own_rows.x), second = with_tiles(own_rows.y);
  int end = sum_up_to_own_lane(first + second);
  if (lane == kLanes - 1) warp_sums[thread / kLanes] = end;
  __syncthreads();
  end += __reduce_add_sync(kWholeWarp, lane < thread / kLanes ? warp_sums[lane] : 0);
  own_rows = {(end - second - first) & 0xFFFF, (end - second) & 0xFFFF};
  const auto record = [&](int expert, int before) {
    if (!real || expert > experts) return;
    moe.expert_table[expert] = before & 0xFFFF;
    moe.expert_table[experts + 1 + expert] = before >> 16;
  };
  if (thread == 0) record(0, 0);
  record(2 * thread + 1, end - second);
  record(2 * thread + 2, end);
  __syncthreads();

  int rank = 0;
#pragma unroll 1
  for (int pair = thread; pair - thread < max(pairs, 1); pair += kThreads) {
    const int place = places[pair];
    const int own_rank =
        take_ranks(rank, warp_counts + (pair - thread) / kLanes, __ballot_sync(kWholeWarp, place >= 0));
    if (pair < pairs) note_first_rank(params, pair, own_rank);
    if (place >= 0) moe.sorted_pairs[rows[place >> 16] + (place & 0xFFFF)] = {pair, own_rank};
  }
}

// ---- Any number, with a share for each of several CTAs

inline constexpr int kAtOnce = 4;  // ids that a thread loads one by one
inline constexpr int kPairsInFlight = 8;

// Those of every kThreads-th pair from `first` on, or -1.
template <class Id>
__device__ __forceinline__ void load_experts(int (&experts)[kAtOnce], const PrepareParams& params, int first,
                                             int end) {
  const View& view = params.inputs.ids;
  Id ids[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const int pair = first + i * kThreads;
    ids[i] = pair < end ? static_cast<const Id*>(view.data)[pair_offset(params.moe.top_k, view, pair)] : -1;
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) experts[i] = expert_of(params.inputs, ids[i]);
}

// Calls visit(pair, expert) for the pairs in [begin, end) that have one. It runs once even if there are none.
template <class Id, class Visit>
__device__ __forceinline__ void for_each_pair(const PrepareParams& params, int begin, int end, Visit visit) {
  int first = begin + static_cast<int>(threadIdx.x);
#pragma unroll 1
  do {
    int experts[kAtOnce];
    load_experts<Id>(experts, params, first, end);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0) visit(first + i * kThreads, experts[i]);
    }
    first += kAtOnce * kThreads;
  } while (first < end);
}

// The same from pair 0, sixteen bytes a load, where the ids are contiguous. Returns the pairs covered.
template <class Id, class Visit>
__device__ __forceinline__ int for_each_plain_pair(const PrepareParams& params, int end, Visit visit) {
  constexpr int kPerLoad = 16 / sizeof(Id);
  const View& ids = params.inputs.ids;
  if (ids.col_stride != 1 || ids.row_stride != ids.cols || reinterpret_cast<uintptr_t>(ids.data) % 16 != 0 ||
      params.inputs.expert_map.present() || end <= 4 * kThreads) {
    return 0;
  }
  const int loads = end / kPerLoad;
  for (int first = static_cast<int>(threadIdx.x); first < loads; first += kPairsInFlight * kThreads) {
    uint4 loaded[kPairsInFlight];
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      loaded[i] = {~0U, ~0U, ~0U, ~0U};
      if (first + i * kThreads < loads) loaded[i] = static_cast<const uint4*>(ids.data)[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kPerLoad; ++j) {
        const auto id = reinterpret_cast<const std::make_unsigned_t<Id>*>(&loaded[i])[j];
        if (id < static_cast<unsigned>(params.moe.schedule.experts))
          visit((first + i * kThreads) * kPerLoad + j, static_cast<int>(id));
      }
    }
  }
  return loads * kPerLoad;
}

// Gives the live pairs of [begin, end) their rows, from next_row[expert] on, and their ranks, from `rank` on.
template <class Id>
__device__ __forceinline__ void place_pairs(const PrepareParams& params, int begin, int end, int* next_row,
                                            int rank) {
  __shared__ int warp_counts[kAtOnce][kWarps];
  const PreparedPass& moe = params.moe;
  const int thread = static_cast<int>(thread_index()), warp = thread / kLanes, lane = thread % kLanes;
#pragma unroll 1
  do {
    int experts[kAtOnce];
    load_experts<Id>(experts, params, begin + thread, end);
    unsigned live_lanes[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      live_lanes[i] = __ballot_sync(kWholeWarp, experts[i] >= 0);
      if (lane == 0) warp_counts[i][warp] = __popc(live_lanes[i]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = begin + i * kThreads + thread,
                own_rank = take_ranks(rank, warp_counts[i], live_lanes[i]);
      if (pair < end) note_first_rank(params, pair, own_rank);
      if (experts[i] >= 0) moe.sorted_pairs[atomicAdd(next_row + experts[i], 1)] = {pair, own_rank};
    }
    __syncthreads();
    begin += kAtOnce * kThreads;
  } while (begin < end);
}

// Adds up what count_kernel found in the shares before the `cta`th, and in the rest.
__device__ __forceinline__ void add_share_counts(const PrepareParams& params, int cta, int* before,
                                                 int* rest) {
  const int experts = params.moe.schedule.experts;
#pragma unroll 1
  for (int share = static_cast<int>(threadIdx.x / kLanes); share < params.sort_ctas; share += kWarps) {
#pragma unroll 1
    for (int first = own_lane(); first < experts; first += kPairsInFlight * kLanes) {
      int counts[kPairsInFlight];
#pragma unroll
      for (int i = 0; i < kPairsInFlight; ++i)
        counts[i] =
            first + i * kLanes < experts ? params.share_counts[share * experts + first + i * kLanes] : 0;
#pragma unroll
      for (int i = 0; i < kPairsInFlight; ++i) {
        if (counts[i] != 0) atomicAdd((share < cta ? before : rest) + first + i * kLanes, counts[i]);
      }
    }
  }
}

// Every sorting CTA learns the counts of all the pairs, and so where its own share of them goes.
template <class Id>
__device__ __forceinline__ void sort_pairs(const PrepareParams& params, int cta, bool real) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int before[kMaxExperts];  // pairs ahead of this CTA's share; later, its next free row
  __shared__ int rest[kMaxExperts];
  __shared__ int all_before;

  const PreparedPass& moe = params.moe;
  const int experts = moe.schedule.experts;
  const int pairs = real ? moe.schedule.tokens * moe.top_k.value : 0;
  const int share = params.sort_share;
  const int share_begin = cta * share;
  const int first_expert = static_cast<int>(threadIdx.x) * kExpertsPerThread;
  __syncthreads();  // an earlier turn has finished with them
  for (int i = 0; i < kExpertsPerThread; ++i) before[first_expert + i] = rest[first_expert + i] = 0;
  if (threadIdx.x == 0) all_before = 0;
  __syncthreads();

  const auto count = [&](int pair, int expert) {
    atomicAdd((pair < share_begin ? before : rest) + expert, 1);
  };
  if (params.share_counts == nullptr) {
    for_each_pair<Id>(params, for_each_plain_pair<Id>(params, pairs, count), pairs, count);
  } else if (real) {
    add_share_counts(params, cta, before, rest);
  }
  __syncthreads();

  uint64_t sums[kExpertsPerThread];  // rows in the low word, M tiles in the high
  int own_before = 0;
  for (int i = 0; i < kExpertsPerThread; ++i) {
    own_before += before[first_expert + i];
    const unsigned rows = before[first_expert + i] + rest[first_expert + i];
    sums[i] = static_cast<uint64_t>(moe.schedule.row_tiling.tiles_for(static_cast<int>(rows))) << 32 | rows;
  }
  own_before = __reduce_add_sync(kWholeWarp, own_before);
  if (own_lane() == 0) atomicAdd(&all_before, own_before);
  uint64_t total;
  Scan(scan_storage).ExclusiveSum(sums, sums, total);
  const auto record = [&](int expert, uint64_t sum) {
    if (cta != 0 || !real) return;
    moe.expert_table[expert] = static_cast<int>(sum);
    moe.expert_table[experts + 1 + expert] = static_cast<int>(sum >> 32);
  };
  for (int i = 0; i < kExpertsPerThread; ++i) {
    if (first_expert + i >= experts) break;
    record(first_expert + i, sums[i]);
    before[first_expert + i] += static_cast<int>(sums[i]);
  }
  if (threadIdx.x == 0) record(experts, total);
  __syncthreads();

  place_pairs<Id>(params, share_begin, min(share_begin + share, pairs), before, all_before);
}

// Each expert's pairs, in each sorting CTA's share.
template <class Id>
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ PrepareParams params) {
  __shared__ int counts[kMaxExperts];
  ptx::griddepcontrol_launch_dependents();
  const int experts = params.moe.schedule.experts,
            pairs = params.moe.schedule.tokens * params.moe.top_k.value;
  const int thread = static_cast<int>(threadIdx.x);
  for (int share = static_cast<int>(blockIdx.x); share < params.sort_ctas;
       share += static_cast<int>(gridDim.x)) {
    for (int expert = thread; expert < experts; expert += kThreads) counts[expert] = 0;
    __syncthreads();
    ptx::griddepcontrol_wait();
    const int begin = share * params.sort_share;
    for_each_pair<Id>(params, begin, min(begin + params.sort_share, pairs),
                      [&](int, int expert) { atomicAdd(counts + expert, 1); });
    __syncthreads();
    for (int expert = thread; expert < experts; expert += kThreads)
      params.share_counts[share * experts + expert] = counts[expert];
  }
}

}  // namespace ng::gpu::prepare
