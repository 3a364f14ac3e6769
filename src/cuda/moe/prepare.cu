// The kernel that prepares an MoE pass. Its CTAs have one of three jobs, and none waits for another:
// sort the pairs by expert, list the live ones for the combine and zero the counters, or write the tokens as
// the tiles take them. Where the sort would outlast the others, a small kernel counts for it beforehand.
#include "cuda/moe/prepare.hpp"

#include <cub/block/block_scan.cuh>

#include "cuda/moe/inputs.cuh"
#include "cuda/parts/fragment_order.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kExpertsPerThread = kMaxExperts / kThreads;
constexpr int kAtOnce = 4;  // ids that a thread loads one by one
constexpr int kPairsInFlight = 8;
constexpr int kListsInCta = kThreads / sm90::LivePairs::kMost;
constexpr int kCtasOnSm = 2;
constexpr int kGroupsPerThread = 2;
constexpr int kGroupsPerCta = kThreads / kGroupLanes * kGroupsPerThread;

// With few tokens this kernel's time goes on fetching its instructions. So while the stream's previous kernel
// finishes, it goes through body(false), which touches no global memory, and then through body(true).
template <class Body>
__device__ __forceinline__ void rehearse_and_run(const PrepareParams& params, Body body) {
#pragma unroll 1
  for (int real = params.rehearse ? 0 : 1; real < 2; ++real) {
    if (real != 0) ptx::griddepcontrol_wait();
    int opaque = real;
    asm volatile("" : "+r"(opaque));  // or the compiler would make two copies of the body
    body(opaque != 0);
  }
}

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
  constexpr int kWarps = kThreads / kLanes;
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
      const int count = lane < kWarps ? warp_counts[i][lane] : 0;
      const int own_rank = rank + __reduce_add_sync(kWholeWarp, lane < warp ? count : 0) +
                           __popc(live_lanes[i] & ((1U << lane) - 1));
      rank += __reduce_add_sync(kWholeWarp, count);
      const int pair = begin + i * kThreads + thread, list = params.list_pairs.quotient(pair);
      if (pair < end && pair == list * params.list_pairs.value) moe.live_pairs[list].first_rank = own_rank;
      if (experts[i] >= 0) moe.sorted_pairs[atomicAdd(next_row + experts[i], 1)] = {pair, own_rank};
    }
    __syncthreads();
    begin += kAtOnce * kThreads;
  } while (begin < end);
}

// Adds up what count_kernel found in the shares before the `cta`th, and in the rest.
__device__ __forceinline__ void add_share_counts(const PrepareParams& params, int cta, int* before,
                                                 int* rest) {
  constexpr int kWarps = kThreads / kLanes;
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
// The order inside an expert varies from run to run; no result depends on it.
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

// For kListsInCta combine tickets, with a thread for each pair.
__device__ __forceinline__ void list_live_pairs(const PrepareParams& params, int cta, bool real) {
  constexpr int kMost = sm90::LivePairs::kMost;
  __shared__ int warp_counts[kThreads / kLanes];
  const PreparedPass& moe = params.moe;
  const Inputs& inputs = params.inputs;
  const int list = cta * kListsInCta + static_cast<int>(threadIdx.x / kMost), own = threadIdx.x % kMost;
  const int most_tokens = moe.schedule.combine_stages * moe.schedule.stage_tokens.value;
  const int tokens = real ? min(most_tokens, moe.schedule.tokens - list * most_tokens) : 0;
  const int token = moe.top_k.quotient(own), pair = list * most_tokens * moe.top_k.value + own;
  const bool exists = token < tokens;
  const int64_t id = exists ? load_integer(inputs.ids, pair_offset(moe.top_k, inputs.ids, pair)) : -1;
  const float weight = exists && !inputs.weight_on_input ? router_weight(inputs, moe.top_k, pair) : 1.0F;
  const bool is_live = expert_of(inputs, id) >= 0;

  const unsigned live_lanes = __ballot_sync(kWholeWarp, is_live);
  __syncthreads();  // an earlier turn has finished with them
  if (own_lane() == 0) warp_counts[threadIdx.x / kLanes] = __popc(live_lanes);
  __syncthreads();
  const int earlier = own_lane() < own / kLanes ? warp_counts[(threadIdx.x - own) / kLanes + own_lane()] : 0;
  const int rank = __reduce_add_sync(kWholeWarp, earlier) + __popc(live_lanes & ((1U << own_lane()) - 1));
  if (!exists) return;
  sm90::LivePairs& live = moe.live_pairs[list];
  if (own == token * moe.top_k.value) live.before_token[token] = rank;
  if (own + 1 == tokens * moe.top_k.value) live.before_token[tokens] = live.count = rank + (is_live ? 1 : 0);
  if (is_live) live.weights[rank] = weight;
}

__device__ __forceinline__ void zero_counters(const PrepareParams& params, int cta, bool real) {
#pragma unroll 1
  for (int i = cta * kThreads + static_cast<int>(threadIdx.x);
       real && i < params.moe.schedule.counter_count(); i += params.listing_ctas * kThreads)
    params.moe.counters[i] = 0;
}

__device__ __forceinline__ int token_of(const PrepareParams& params, int row) {
  return params.by_pair ? params.moe.top_k.quotient(row) : row;
}

// Reads the whole of every row that the CTA has a group of, and notes its largest magnitude.
__device__ __forceinline__ void measure_rows(const PrepareParams& params, int cta, int rows,
                                             uint32_t* largest) {
  const unsigned row_groups = params.moe.schedule.up_k_tiles;
  const unsigned first = cta * kGroupsPerCta / row_groups;
  const unsigned end = min(ceil_div((cta + 1U) * kGroupsPerCta, row_groups), static_cast<unsigned>(rows));
  __syncthreads();  // an earlier turn has finished with them
  if (threadIdx.x < kGroupsPerCta) largest[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 2
  for (unsigned start = first * row_groups; start < end * row_groups; start += kThreads / kGroupLanes) {
    const unsigned group = start + threadIdx.x / kGroupLanes, row = group / row_groups;
    TokenLane lane;
    if (row < end)
      lane.load(params.inputs, token_of(params, row),
                group % row_groups * kScaleBlock + threadIdx.x % kGroupLanes * kLaneValues);
    const float magnitude = max_over_lanes(static_cast<float>(lane.largest_magnitude()), kGroupLanes);
    if (row < end && threadIdx.x % kGroupLanes == 0)
      atomicMax(largest + (row - first), static_cast<uint32_t>(magnitude));
  }
  __syncthreads();
}

// Tokens that are e4m3 already are copied, which pads their rows and lays their scales out alike.
__device__ __forceinline__ void quantize_tokens(const PrepareParams& params, int cta) {
  const GroupRows& out = params.moe.tokens;
  const unsigned row_groups = params.moe.schedule.up_k_tiles;
  __shared__ uint32_t largest[kGroupsPerCta];
  const int first_row = static_cast<int>(cta * kGroupsPerCta / row_groups);
  int row[kGroupsPerThread], k_tile[kGroupsPerThread];
  for (int i = 0; i < kGroupsPerThread; ++i) {
    const unsigned group = cta * kGroupsPerCta + (i * kThreads + threadIdx.x) / kGroupLanes;
    row[i] = static_cast<int>(group / row_groups);
    k_tile[i] = static_cast<int>(group % row_groups);
  }
  rehearse_and_run(params, [&](bool real) {
    const Inputs& inputs = params.inputs;
    const Divisor& top_k = params.moe.top_k;
    const int rows = real ? params.moe.schedule.tokens * (params.by_pair ? top_k.value : 1) : 0;
    TokenLane lanes[kGroupsPerThread];
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i) {
      if (row[i] < rows)
        lanes[i].load(inputs, token_of(params, row[i]),
                      k_tile[i] * kScaleBlock + threadIdx.x % kGroupLanes * kLaneValues);
    }
    if (inputs.row_scales) measure_rows(params, cta, rows, largest);
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i) {
      const bool live = row[i] < rows;
      int expert = 0;
      float factor = 1.0F;
      if (params.by_pair && live) {
        expert = max(expert_of(inputs, load_integer(inputs.ids, pair_offset(top_k, inputs.ids, row[i]))), 0);
        if (inputs.weight_on_input) factor = router_weight(inputs, top_k, row[i]);
      }
      const QuantizedLane result =
          lanes[i].quantize(inputs,
                            inputs.row_scales ? row_scale(inputs, largest[row[i] - first_row])
                                              : FixedScale(real ? inputs.token_scale.of(expert) : nullptr),
                            factor);
      store_k_tile(out.data + row[i] * out.row_bytes + k_tile[i] * kScaleBlock, result.bytes, live,
                   params.in_fragment_order);
      if (live && threadIdx.x % kGroupLanes == 0) out.scale(row[i], k_tile[i]) = result.scale;
    }
  });
}

// For a weight-only layer. Four threads copy a group, and each of them eight values of every 32.
__device__ __forceinline__ void copy_tokens(const PrepareParams& params, int cta) {
  static_assert(kGroupsPerCta * 4 == kThreads);
  const unsigned row_groups = params.moe.schedule.up_k_tiles, group = cta * kGroupsPerCta + threadIdx.x / 4;
  const int row = static_cast<int>(group / row_groups),
            first = static_cast<int>(group % row_groups) * kScaleBlock;
  const int own = threadIdx.x % 4;
  const Inputs& inputs = params.inputs;
  const Divisor& top_k = params.moe.top_k;
  ptx::griddepcontrol_wait();
  if (row >= params.moe.schedule.tokens * (params.by_pair ? top_k.value : 1)) return;
  const auto* from =
      static_cast<const uint16_t*>(inputs.x.data) + token_of(params, row) * inputs.x.row_stride;
  uint4 eights[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = first + 32 * i + 8 * own;
    if (column < inputs.x.cols) eights[i] = __ldcs(reinterpret_cast<const uint4*>(from + column));
  }
  if (inputs.weight_on_input) {
    const float weight = router_weight(inputs, top_k, row);
#pragma unroll
    for (uint4& eight : eights) eight = weighted(eight, inputs.x.dtype, weight);
  }
  const GroupRows& out = params.moe.tokens;
  auto* to = reinterpret_cast<uint4*>(out.data + row * out.row_bytes + 2 * first);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](int t) { return wide_fragment_pair(eights[t], i); };
    if (params.in_fragment_order) to[4 * own + i] = {pair(0), pair(1), pair(2), pair(3)};
    if (!params.in_fragment_order) to[4 * i + own] = eights[i];
  }
}

__global__ void __launch_bounds__(kThreads, kCtasOnSm)
    prepare_kernel(const __grid_constant__ PrepareParams params) {
  ptx::griddepcontrol_launch_dependents();
  // One turn, unless the call is limited to some SMs.
  for (int turn = static_cast<int>(blockIdx.x); turn < params.ctas; turn += static_cast<int>(gridDim.x)) {
    const int cta = turn - params.sort_ctas;
    if (cta >= params.listing_ctas && params.weight_only) {
      copy_tokens(params, cta - params.listing_ctas);
    } else if (cta >= params.listing_ctas) {
      quantize_tokens(params, cta - params.listing_ctas);
    } else if (cta >= 0) {
      rehearse_and_run(params, [&](bool real) {
        zero_counters(params, cta, real);
        list_live_pairs(params, cta, real);
      });
    } else if (params.inputs.ids.dtype == NG_INT32) {
      rehearse_and_run(params, [&](bool real) { sort_pairs<int32_t>(params, turn, real); });
    } else {
      rehearse_and_run(params, [&](bool real) { sort_pairs<int64_t>(params, turn, real); });
    }
  }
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

}  // namespace

void load_prepare_kernels() {
  for (const auto kernel : {count_kernel<int32_t>, count_kernel<int64_t>, prepare_kernel})
    load_kernel(kernel);
}

void launch_prepare(PrepareParams& params, const Placement& placement) {
  const MoeSchedule& schedule = params.moe.schedule;
  const int pairs = schedule.tokens * params.moe.top_k.value;
  params.sort_share = ceil_div(pairs, params.sort_ctas);
  params.list_pairs =
      Divisor::of(schedule.combine_stages * schedule.stage_tokens.value * params.moe.top_k.value);
  params.listing_ctas = ceil_div(schedule.run_combines.value, kListsInCta);
  params.ctas = params.sort_ctas + params.listing_ctas;
  if (params.writes_tokens)
    params.ctas += ceil_div((params.by_pair ? pairs : schedule.tokens) * schedule.up_k_tiles, kGroupsPerCta);
  params.rehearse = placement.whole_device && params.ctas <= kCtasOnSm * placement.sms;
  if (params.share_counts != nullptr) {
    launch(params.inputs.ids.dtype == NG_INT32 ? count_kernel<int32_t> : count_kernel<int64_t>,
           placement.grid(std::min(params.sort_ctas, placement.sms), kThreads), placement.stream, params);
  }
  const int ctas = placement.whole_device ? params.ctas : std::min(params.ctas, placement.sms);
  launch(prepare_kernel, placement.grid(ctas, kThreads), placement.stream, params);
}

}  // namespace ng::gpu
