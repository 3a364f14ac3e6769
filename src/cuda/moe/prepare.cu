// The kernel that prepares an MoE pass. Its CTAs have one of three jobs, and none waits for another:
// sort the pairs by expert, list the live ones for the combine and zero the counters, or write the tokens as
// the tiles take them. In a large batch, a small kernel counts for the sort beforehand.
#include "cuda/moe/prepare.hpp"

#include "cuda/moe/sort_pairs.cuh"
#include "cuda/parts/fragment_order.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

using namespace prepare;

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
    } else if (params.has_few_pairs) {
      rehearse_and_run(params, [&](bool real) { sort_few_pairs(params, real); });
    } else if (params.inputs.ids.dtype == NG_INT32) {
      rehearse_and_run(params, [&](bool real) { sort_pairs<int32_t>(params, turn, real); });
    } else {
      rehearse_and_run(params, [&](bool real) { sort_pairs<int64_t>(params, turn, real); });
    }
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
  params.has_few_pairs = params.sort_ctas == 1 && params.share_counts == nullptr && pairs <= kFewPairs;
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
