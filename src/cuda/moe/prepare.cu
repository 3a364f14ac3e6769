// The first kernel of an MoE pass. Its blocks have one of three jobs, and none waits for another:
// sort the pairs by expert, copy the router's weights and zero the counters, or quantise tokens.
#include "cuda/moe/prepare.hpp"

#include <cub/block/block_scan.cuh>

#include "cuda/moe/tiles.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/ptx/copy.cuh"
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

__device__ __forceinline__ int64_t pair_offset(const PrepareParams& params, const View& view, int pair) {
  const int token = params.moe.token_of(pair);
  return view.offset(0, token, pair - token * params.moe.top_k);
}

// The local expert that an id names, or -1.
__device__ __forceinline__ int expert_of(const PrepareParams& params, int64_t id) {
  const View& map = params.expert_map;
  if (map.present()) id = id >= 0 && id < map.cols ? load_integer(map, id * map.col_stride) : -1;
  return id >= 0 && id < params.moe.schedule.experts ? static_cast<int>(id) : -1;
}

// Calls visit(pair, expert) for the pairs in [begin, end) that have one.
template <class Id, class Visit>
__device__ __forceinline__ void for_each_pair(const PrepareParams& params, int begin, int end, Visit visit) {
  for (int first = begin + static_cast<int>(threadIdx.x); first < end; first += kPairsInFlight * kThreads) {
    Id ids[kPairsInFlight];
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      const int pair = first + i * kThreads;
      if (pair >= end) break;
      ids[i] = static_cast<const Id*>(params.ids.data)[pair_offset(params, params.ids, pair)];
    }
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      if (first + i * kThreads >= end) break;
      const int expert = expert_of(params, ids[i]);
      if (expert >= 0) visit(first + i * kThreads, expert);
    }
  }
}

// Starts memory on the first tickets' weights, which covers the wait for the second kernel to get going.
__device__ __forceinline__ void prefetch_weights(const PrepareParams& params, const ExpertTable& table) {
  const MoeSchedule& schedule = params.moe.schedule;
  const int tickets = min(params.prefetch_tickets, schedule.up_tickets(table.tile_begin[schedule.experts]));
  for (int ticket = static_cast<int>(blockIdx.x + threadIdx.x / 32 * params.sort_blocks); ticket < tickets;
       ticket += kThreads / 32 * params.sort_blocks) {
    const Work work = work_of(ticket, schedule, table);
    const int ahead = lane_index() / 2;
    if (ahead * tickets < params.prefetch_stages && work.k_begin + ahead < work.k_end) {
      ptx::cp_async_bulk_prefetch_tensor(&params.moe.gate_up_map, (work.k_begin + ahead) * kScaleBlock,
                                         first_weight_row(params.moe, work, lane_index() % 2), work.expert,
                                         ptx::L2Policy::kEvictFirst);
    }
  }
}

// Every sorting block counts all the pairs, and so learns alone where its own share of them goes.
// The order inside an expert varies from run to run; no result depends on it.
template <class Id>
__device__ __forceinline__ void sort_pairs(const PrepareParams& params) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int before[kMaxExperts];  // pairs ahead of this block's share; later, its next free row
  __shared__ int rest[kMaxExperts];
  __shared__ int table[2 * (kMaxExperts + 1)];

  const MoeParams& moe = params.moe;
  const int experts = moe.schedule.experts;
  const int pairs = moe.schedule.tokens * moe.top_k;
  const int share = ceil_div(pairs, params.sort_blocks);
  const int share_begin = static_cast<int>(blockIdx.x) * share;
  const int first_expert = static_cast<int>(threadIdx.x) * kExpertsPerThread;
  for (int i = 0; i < kExpertsPerThread; ++i) before[first_expert + i] = rest[first_expert + i] = 0;
  if (threadIdx.x == 0 && params.prefetch_stages > 0) ptx::prefetch_tensormap(&moe.gate_up_map);
  __syncthreads();
  ptx::griddepcontrol_wait();
  NG_TRACE(moe, threadIdx.x == 0, 100, 0);

  for_each_pair<Id>(params, 0, pairs,
                    [&](int pair, int expert) { atomicAdd((pair < share_begin ? before : rest) + expert, 1); });
  __syncthreads();
  NG_TRACE(moe, threadIdx.x == 0, 101, 0);

  uint64_t sums[kExpertsPerThread];  // rows in the low word, row tiles in the high
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const unsigned rows = before[first_expert + i] + rest[first_expert + i];
    sums[i] = static_cast<uint64_t>(ceil_div(rows, static_cast<unsigned>(moe.schedule.width))) << 32 | rows;
  }
  uint64_t total;
  Scan(scan_storage).ExclusiveSum(sums, sums, total);
  const auto record = [&](int expert, uint64_t sum) {
    table[expert] = static_cast<int>(sum);
    table[experts + 1 + expert] = static_cast<int>(sum >> 32);
  };
  for (int i = 0; i < kExpertsPerThread; ++i) {
    if (first_expert + i >= experts) break;
    record(first_expert + i, sums[i]);
    before[first_expert + i] += static_cast<int>(sums[i]);
  }
  if (threadIdx.x == 0) record(experts, total);
  __syncthreads();
  NG_TRACE(moe, threadIdx.x == 0, 102, 0);

  if (params.prefetch_stages > 0) prefetch_weights(params, expert_table_at(table, experts));
  NG_TRACE(moe, threadIdx.x == 0, 103, 0);
  if (blockIdx.x == 0) {
    for (int i = static_cast<int>(threadIdx.x); i < 2 * (experts + 1); i += kThreads) moe.expert_table[i] = table[i];
  }
  for_each_pair<Id>(params, share_begin, min(share_begin + share, pairs),
                    [&](int pair, int expert) { moe.sorted_pairs[atomicAdd(before + expert, 1)] = pair; });
  NG_TRACE(moe, threadIdx.x == 0, 104, 0);
}

__device__ __forceinline__ void copy_weights_and_zero_counters(const PrepareParams& params, int block) {
  ptx::griddepcontrol_wait();
  const int index = block * kThreads + static_cast<int>(threadIdx.x);
  for (int i = index; i < params.counter_count; i += params.weight_blocks * kThreads) params.moe.counters[i] = 0;
  if (index >= params.moe.schedule.tokens * params.moe.top_k) return;
  const int64_t id = load_integer(params.ids, pair_offset(params, params.ids, index));
  const uint32_t weight = __float_as_uint(load_float(params.weights, pair_offset(params, params.weights, index)));
  params.moe.pair_weights[index] = expert_of(params, id) < 0 ? kNoExpert : min(weight, kNoExpert - 1);
}

// Tokens that are e4m3 already are copied, which pads their rows and lays their scales out alike.
__device__ __forceinline__ void quantize_tokens(const PrepareParams& params, int block) {
  const View& x = params.x;
  const GroupRows& out = params.moe.tokens;
  const unsigned row_groups = params.moe.schedule.up_k_blocks;
  const bool quantized = x.format == NG_E4M3;
  int token[kGroupsPerThread], column[kGroupsPerThread];
  for (int i = 0; i < kGroupsPerThread; ++i) {
    const unsigned group = block * kGroupsPerBlock + (i * kThreads + threadIdx.x) / kGroupLanes;
    token[i] = static_cast<int>(group / row_groups);
    column[i] = static_cast<int>(group % row_groups * kScaleBlock + threadIdx.x % kGroupLanes * kLaneValues);
  }
  ptx::griddepcontrol_wait();

  uint4 raw[kGroupsPerThread][2] = {};
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    if (token[i] >= params.moe.schedule.tokens || column[i] >= x.cols) continue;
    const int64_t offset = (token[i] * x.row_stride + column[i]) << (quantized ? 0 : 1);
    const auto* source = reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(x.data) + offset);
    raw[i][0] = source[0];
    if (!quantized) raw[i][1] = source[1];
  }
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    QuantizedLane result{raw[i][0], 0.0F};
    if (!quantized) {
      float values[kLaneValues];
      const auto unpack = [&](ng_format format) {
#pragma unroll
        for (int word = 0; word < kLaneValues / 2; ++word) {
          const float2 pair = unpack_pair(reinterpret_cast<const uint32_t*>(raw[i])[word], format);
          values[2 * word] = pair.x;
          values[2 * word + 1] = pair.y;
        }
      };
      x.format == NG_FLOAT16 ? unpack(NG_FLOAT16) : unpack(NG_BFLOAT16);
      result = quantize_group(values, params.token_scale);
    }
    if (token[i] >= params.moe.schedule.tokens) continue;
    *reinterpret_cast<uint4*>(out.data + token[i] * out.row_bytes + column[i]) = result.bytes;
    if (threadIdx.x % kGroupLanes != 0) continue;
    if (quantized) {
      const Scales& given = x.scales;
      result.scale = given.data[(params.first_token + token[i]) / given.block_rows * given.row_stride +
                                column[i] / given.block_cols * given.col_stride];
    }
    out.scales[token[i] * out.row_scales + column[i] / kScaleBlock] = result.scale;
  }
  NG_TRACE(params.moe, threadIdx.x == 0 && block == 0, 105, 0);
}

__global__ void __launch_bounds__(kThreads, 2) prepare_kernel(const __grid_constant__ PrepareParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int block = static_cast<int>(blockIdx.x) - params.sort_blocks;
  if (block < 0) {
    params.ids.format == NG_INT32 ? sort_pairs<int32_t>(params) : sort_pairs<int64_t>(params);
  } else if (block < params.weight_blocks) {
    copy_weights_and_zero_counters(params, block);
  } else {
    quantize_tokens(params, block - params.weight_blocks);
  }
}

}  // namespace

void load_prepare_kernel() { load_kernel(prepare_kernel, 120000); }

void launch_prepare(PrepareParams& params, void* stream) {
  const MoeSchedule& schedule = params.moe.schedule;
  params.weight_blocks = ceil_div(schedule.tokens * params.moe.top_k, kThreads);
  const int token_blocks = ceil_div(schedule.tokens * schedule.up_k_blocks, kGroupsPerBlock);
  const auto blocks = static_cast<unsigned>(params.sort_blocks + params.weight_blocks + token_blocks);
  launch(prepare_kernel, {blocks, kThreads, params.moe.flags & 4 ? 120000 : 0}, stream, params);
}

}  // namespace ng::gpu
