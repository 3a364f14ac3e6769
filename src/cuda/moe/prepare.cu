// The first kernel of an MoE pass. Its blocks have one of three jobs, and none waits for another:
// sort the pairs by expert, copy the router's weights and zero the counters, or quantise tokens.
#include "cuda/moe/prepare.hpp"

#include <cub/block/block_scan.cuh>

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/trace.cuh"

namespace ng::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kExpertsPerThread = kMaxExperts / kThreads;
constexpr int kPairsInFlight = 8;
constexpr int kGroupsPerThread = 2;
constexpr int kGroupsPerBlock = kThreads / kGroupLanes * kGroupsPerThread;

// Calls visit(pair, expert) for the pairs in [begin, end) that have one.
template <class Id, class Visit>
__device__ __forceinline__ void for_each_pair(const PrepareParams& params, int begin, int end, Visit visit) {
  for (int first = begin + static_cast<int>(threadIdx.x); first < end; first += kPairsInFlight * kThreads) {
    Id ids[kPairsInFlight];
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      const int pair = first + i * kThreads;
      if (pair >= end) break;
      ids[i] = static_cast<const Id*>(
          params.inputs.ids.data)[pair_offset(params.moe.top_k, params.inputs.ids, pair)];
    }
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      if (first + i * kThreads >= end) break;
      const int expert = expert_of(params.inputs, ids[i]);
      if (expert >= 0) visit(first + i * kThreads, expert);
    }
  }
}

// The same from pair 0, sixteen bytes a load, where the ids are contiguous. Returns how many pairs it
// covered.
template <class Id, class Visit>
__device__ __forceinline__ int for_each_plain_pair(const PrepareParams& params, int end, Visit visit) {
  constexpr int kPerLoad = 16 / sizeof(Id);
  const View& ids = params.inputs.ids;
  if (ids.col_stride != 1 || ids.row_stride != ids.cols || reinterpret_cast<uintptr_t>(ids.data) % 16 != 0 ||
      params.inputs.expert_map.present() || end <= kThreads) {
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

// Every sorting block counts all the pairs, and so learns alone where its own share of them goes.
// The order inside an expert varies from run to run; no result depends on it.
template <class Id>
__device__ __forceinline__ void sort_pairs(const PrepareParams& params) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int before[kMaxExperts];  // pairs ahead of this block's share; later, its next free row
  __shared__ int rest[kMaxExperts];

  const MoeParams& moe = params.moe;
  const int experts = moe.schedule.experts;
  const int pairs = moe.schedule.tokens * moe.top_k.count;
  const int share = ceil_div(pairs, params.sort_blocks);
  const int share_begin = static_cast<int>(blockIdx.x) * share;
  const int first_expert = static_cast<int>(threadIdx.x) * kExpertsPerThread;
  for (int i = 0; i < kExpertsPerThread; ++i) before[first_expert + i] = rest[first_expert + i] = 0;
  __syncthreads();
  ptx::griddepcontrol_wait();
  NG_TRACE(moe, threadIdx.x == 0, 100, 0);

  const auto count = [&](int pair, int expert) {
    atomicAdd((pair < share_begin ? before : rest) + expert, 1);
  };
  for_each_pair<Id>(params, for_each_plain_pair<Id>(params, pairs, count), pairs, count);
  __syncthreads();
  NG_TRACE(moe, threadIdx.x == 0, 101, 0);

  uint64_t sums[kExpertsPerThread];  // rows in the low word, row tiles in the high
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const unsigned rows = before[first_expert + i] + rest[first_expert + i];
    sums[i] = static_cast<uint64_t>(moe.schedule.tiles_for(static_cast<int>(rows))) << 32 | rows;
  }
  uint64_t total;
  Scan(scan_storage).ExclusiveSum(sums, sums, total);
  const auto record = [&](int expert, uint64_t sum) {
    if (blockIdx.x != 0) return;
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
  NG_TRACE(moe, threadIdx.x == 0, 102, 0);

  for_each_pair<Id>(params, share_begin, min(share_begin + share, pairs),
                    [&](int pair, int expert) { moe.sorted_pairs[atomicAdd(before + expert, 1)] = pair; });
  NG_TRACE(moe, threadIdx.x == 0, 104, 0);
}

__device__ __forceinline__ void copy_weights_and_zero_counters(const PrepareParams& params, int block) {
  ptx::griddepcontrol_wait();
  const int index = block * kThreads + static_cast<int>(threadIdx.x);
  for (int i = index; i < params.moe.schedule.counter_count(); i += params.weight_blocks * kThreads)
    params.moe.counters[i] = 0;
  if (index >= params.moe.schedule.tokens * params.moe.top_k.count) return;
  const int64_t id = load_integer(params.inputs.ids, pair_offset(params.moe.top_k, params.inputs.ids, index));
  const uint32_t weight = __float_as_uint(
      load_float(params.inputs.weights, pair_offset(params.moe.top_k, params.inputs.weights, index)));
  params.moe.pair_weights[index] = expert_of(params.inputs, id) < 0 ? kNoExpert : min(weight, kNoExpert - 1);
}

// Tokens that are e4m3 already are copied, which pads their rows and lays their scales out alike.
__device__ __forceinline__ void quantize_tokens(const PrepareParams& params, int block) {
  const GroupRows& out = params.moe.tokens;
  const unsigned row_groups = params.moe.schedule.up_k_blocks;
  int token[kGroupsPerThread], column[kGroupsPerThread];
  for (int i = 0; i < kGroupsPerThread; ++i) {
    const unsigned group = block * kGroupsPerBlock + (i * kThreads + threadIdx.x) / kGroupLanes;
    token[i] = static_cast<int>(group / row_groups);
    column[i] = static_cast<int>(group % row_groups * kScaleBlock + threadIdx.x % kGroupLanes * kLaneValues);
  }
  ptx::griddepcontrol_wait();

  TokenLane lanes[kGroupsPerThread];
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    if (token[i] < params.moe.schedule.tokens) lanes[i].load(params.inputs, token[i], column[i]);
  }
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    const QuantizedLane result = lanes[i].quantize(params.inputs);
    if (token[i] >= params.moe.schedule.tokens) continue;
    *reinterpret_cast<uint4*>(out.data + token[i] * out.row_bytes + column[i]) = result.bytes;
    if (threadIdx.x % kGroupLanes == 0)
      out.scales[token[i] * out.row_scales + column[i] / kScaleBlock] = result.scale;
  }
  NG_TRACE(params.moe, threadIdx.x == 0 && block == 0, 105, 0);
}

__global__ void __launch_bounds__(kThreads, 2) prepare_kernel(const __grid_constant__ PrepareParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int block = static_cast<int>(blockIdx.x) - params.sort_blocks;
  if (block < 0) {
    params.inputs.ids.format == NG_INT32 ? sort_pairs<int32_t>(params) : sort_pairs<int64_t>(params);
  } else if (block < params.weight_blocks) {
    copy_weights_and_zero_counters(params, block);
  } else {
    quantize_tokens(params, block - params.weight_blocks);
  }
}

}  // namespace

void load_prepare_kernel() { load_kernel(prepare_kernel); }

void launch_prepare(PrepareParams& params, void* stream) {
  const MoeSchedule& schedule = params.moe.schedule;
  params.weight_blocks = ceil_div(schedule.tokens * params.moe.top_k.count, kThreads);
  const int token_blocks = ceil_div(schedule.tokens * schedule.up_k_blocks, kGroupsPerBlock);
  const auto blocks = static_cast<unsigned>(params.sort_blocks + params.weight_blocks + token_blocks);
  launch(prepare_kernel, {blocks, kThreads}, stream, params);
}

}  // namespace ng::gpu
