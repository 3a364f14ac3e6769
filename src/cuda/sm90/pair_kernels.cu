// A decode step, where latency is all that separates a layer from the memory limit. Each (token, expert) pair
// is a matrix-vector product, so there is no sort kernel, no counter and no combine: both kernels work out
// their share from the ids and start streaming. Pairs with the same expert read it at the same time, once
// from memory.
//
// A block of each kernel fits one SM, and the down weights load while the up kernel drains.
#include "cuda/sm90/pair_kernels.hpp"

#include "cuda/moe/inputs.cuh"
#include "cuda/parts/activation.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/strips.cuh"
#include "cuda/trace.cuh"

namespace ng::sm90 {
namespace {

using gpu::Cursor;
using gpu::kWholeWarp;
using gpu::lane_index;
using gpu::PairParams;

constexpr int kPairsPerLane = kMaxDecodePairs / 32;

// Two blocks of one kernel on an SM would share its bandwidth while another SM idles. Registers keep the up
// blocks apart, and shared memory the down blocks; one of each still fits.
constexpr int kUpRegisters = 88;
constexpr int kDownRegisters = 80;
static_assert(2 * kUpRegisters * kStripThreads > 65536 &&
              (kUpRegisters + kDownRegisters) * kStripThreads <= 65536);

// Control data, then the vectors, then the stages.
extern __shared__ __align__(kSwizzleBytes) uint8_t shared_memory[];

__device__ __forceinline__ void sync_math_threads() { ptx::bar_sync(1, kMathWarps * 32); }

// Exact for values below 2^20, and far quicker than integer division.
__device__ __forceinline__ int small_quotient(int value, int divisor) {
  return static_cast<int>(__fdividef(value + 0.5F, divisor));
}

// ---- Up: the blocks are dealt out to the pairs, and each takes a run of its pair's channels, eight at a
// time.

struct UpControl {
  StripRing ring;
  float token_scales[kMaxDecodeBlocks];
  float2 warp_sums[2][kMathWarps][kStripRows / 2];
};
static_assert(sizeof(UpControl) <= kStripControlBytes);

struct UpShare {
  int pair, expert;
  int begin, end;  // channels
  bool shares_expert;
};

// Every warp works this out for itself, which saves a barrier.
__device__ __forceinline__ UpShare find_up_share(const PairParams& params) {
  int64_t offsets[kPairsPerLane];
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i)
    offsets[i] = gpu::pair_offset(params.top_k, params.inputs.ids, 32 * i + lane_index());
  ptx::griddepcontrol_wait();
  NG_TRACE(params, threadIdx.x == 256, 0, 0);

  int64_t ids[kPairsPerLane];
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i)
    ids[i] = 32 * i + lane_index() < params.pairs ? gpu::load_integer(params.inputs.ids, offsets[i]) : -1;
  int experts[kPairsPerLane], rank[kPairsPerLane];
  unsigned live = 0;
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i) {
    experts[i] = gpu::expert_of(params.inputs, ids[i]);
    const unsigned has_expert = __ballot_sync(kWholeWarp, experts[i] >= 0);
    rank[i] = static_cast<int>(live + __popc(has_expert & ((1U << lane_index()) - 1)));
    live += __popc(has_expert);
  }

  const int pair_blocks = small_quotient(gridDim.x, max(live, 1U));
  const int own_rank = small_quotient(blockIdx.x, pair_blocks);
  const int part = static_cast<int>(blockIdx.x) - own_rank * pair_blocks;
  int found = -1;
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i) {
    if (experts[i] >= 0 && rank[i] == own_rank) found = (32 * i + lane_index()) * kMaxExperts + experts[i];
  }
  found = __reduce_max_sync(kWholeWarp, found);
  if (found < 0) return {};

  UpShare share{found / kMaxExperts, found % kMaxExperts};
  const int strips = params.intermediate_size / 8;
  share.begin = 8 * gpu::uniform(small_quotient(strips * part, pair_blocks));
  share.end = 8 * gpu::uniform(small_quotient(strips * (part + 1), pair_blocks));
  int users = 0;
  for (const int expert : experts) users += expert == share.expert ? 1 : 0;
  share.shares_expert = __reduce_add_sync(kWholeWarp, users) > 1;
  return share;
}

__device__ __forceinline__ void load_up(const PairParams& params, const UpShare& share, StripRing& ring,
                                        const uint8_t* stages, int loader) {
  const int k_blocks = ceil_div(params.hidden_size, kScaleBlock);
  const auto policy = share.shares_expert ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  const Scales& scales = params.gate_up_scales;
  const float* expert_scales = scales.data + share.expert * scales.group_stride;
  int left = (share.end - share.begin) / 8 * ceil_div(k_blocks, kMathWarps);
  Cursor stage;
  for (int channel = share.begin; channel < share.end; channel += 8) {
    const float* row_scales[] = {
        expert_scales + channel / kScaleBlock * scales.row_stride,
        expert_scales + (channel + params.intermediate_size) / kScaleBlock * scales.row_stride};
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += kMathWarps) {
      const int own = first + loader * kStripsPerLoader;
      ring.load(
          stage, stages, loader, k_blocks - own,
          [&](int i, uint32_t to, uint64_t* full) {
            ptx::cp_async_bulk_tensor(to, &params.gate_up_map, (own + i) * kScaleBlock, channel, 0,
                                      share.expert, full, policy);
          },
          [&](int i, int r) { return row_scales[r] + (own + i) * scales.col_stride; });
      NG_TRACE(params, threadIdx.x == 256 && first == 0 && channel == share.begin, 2, 0);
      stage.advance(params.stages);
      if (--left <= params.handover) ptx::griddepcontrol_launch_dependents();
    }
  }
  NG_TRACE(params, threadIdx.x == 256, 3, 0);
  ptx::cp_async_wait_all();
}

__global__ void __maxnreg__(kUpRegisters) pair_up_kernel(const __grid_constant__ PairParams params) {
  ptx::setmaxnreg_inc<kUpRegisters>();  // changes nothing, but makes the compiler ask for all of them
  auto& shared = *reinterpret_cast<UpControl*>(shared_memory);
  const int k_blocks = ceil_div(params.hidden_size, kScaleBlock);
  uint8_t* vectors = shared_memory + kStripControlBytes;
  uint8_t* stages = vectors + round_up(k_blocks, kMathWarps) * kScaleBlock;
  const int warp = gpu::warp_index();
  if (threadIdx.x == 0) {
    shared.ring.init();
    ptx::prefetch_tensormap(&params.gate_up_map);
  }
  __syncthreads();
  const UpShare share = find_up_share(params);
  NG_TRACE(params, threadIdx.x == 256, 1, 0);
  if (share.begin == share.end) return;
  if (warp >= kMathWarps) return load_up(params, share, shared.ring, stages, warp - kMathWarps);

  const int token = params.top_k.token_of(share.pair);
  for (int first = 0; first < k_blocks; first += 2 * kVectorsAtOnce) {
    gpu::TokenLane lanes[2];
    const int vector = first + static_cast<int>(threadIdx.x) / gpu::kGroupLanes;
    const int column = first * kScaleBlock + static_cast<int>(threadIdx.x) * gpu::kLaneValues;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      lanes[i].load(params.inputs, token, column + i * kVectorsAtOnce * kScaleBlock);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const gpu::QuantizedLane quantized = lanes[i].quantize(params.inputs);
      if (vector + i * kVectorsAtOnce >= k_blocks) continue;
      store_vector(vectors, vector + i * kVectorsAtOnce, quantized.bytes);
      if (threadIdx.x % gpu::kGroupLanes == 0)
        shared.token_scales[vector + i * kVectorsAtOnce] = quantized.scale;
    }
  }
  ptx::fence_proxy_async();
  sync_math_threads();
  NG_TRACE(params, threadIdx.x == 0, 4, 0);

  Cursor stage;
  for (int channel = share.begin; channel < share.end; channel += 8) {
    float2 gate_up{};
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += kMathWarps) {
      const float2 product = shared.ring.multiply(stage, stages, vectors + first * kScaleBlock, warp,
                                                  shared.token_scales[first + warp]);
      if (first + warp < k_blocks) gate_up = {gate_up.x + product.x, gate_up.y + product.y};
      stage.advance(params.stages);
    }
    auto& warp_sums = shared.warp_sums[channel / 8 % 2];
    warp_sums[warp][lane_index() / 4] = gate_up;
    sync_math_threads();
    if (warp != channel / 8 % kMathWarps) continue;
    float gate = 0.0F, up = 0.0F;
    for (const auto& sums : warp_sums) {
      gate += sums[lane_index() % 8].x;
      up += sums[lane_index() % 8].y;
    }
    gpu::with_activation(params.activation,
                         [&](auto activation) { gate = gpu::gated<activation()>(gate, up, params.limit); });
    if (lane_index() < 8)
      params.hidden[share.pair * params.intermediate_size + channel + lane_index()] = gate;
  }
  NG_TRACE(params, threadIdx.x == 0, 5, 0);
}

// ---- Down: a block owns some output columns and walks all the pairs, so the sum over top-k stays in
// registers.

struct SortedPair {
  int16_t expert, pair;
  float weight;
};

struct Vector {
  float scale;
  int token;  // -1 past the last
};

struct DownControl {
  StripRing ring;
  alignas(16) int keys[kMaxDecodePairs];
  SortedPair sorted[kMaxDecodePairs + 1];
  Vector vectors[2][kVectorsAtOnce];
};
static_assert(sizeof(DownControl) <= kStripControlBytes);

// Returns how many pairs have an expert. The up kernel has waited for the call's inputs before it let this
// one start.
__device__ __forceinline__ int sort_pairs(const PairParams& params, DownControl& shared) {
  constexpr int kLast = kMaxExperts * kMaxDecodePairs;
  const int pair = static_cast<int>(threadIdx.x);
  int expert = -1;
  float weight = 0.0F;
  if (pair < params.pairs) {
    weight =
        gpu::load_float(params.inputs.weights, gpu::pair_offset(params.top_k, params.inputs.weights, pair));
    expert = gpu::expert_of(
        params.inputs,
        gpu::load_integer(params.inputs.ids, gpu::pair_offset(params.top_k, params.inputs.ids, pair)));
  }
  const int key = expert < 0 ? kLast : expert * kMaxDecodePairs + pair;
  if (pair < kMaxDecodePairs) shared.keys[pair] = key;
  const int live = __syncthreads_count(expert >= 0);
  if (expert >= 0) {
    int rank = 0;
    for (int i = 0; i < params.pairs; i += 4) {
      const int4 others = *reinterpret_cast<const int4*>(shared.keys + i);
      rank += (others.x < key) + (others.y < key) + (others.z < key) + (others.w < key);
    }
    shared.sorted[rank] = {static_cast<int16_t>(expert), static_cast<int16_t>(pair), weight};
  }
  if (pair == 0) shared.sorted[live].expert = -1;
  __syncthreads();
  return gpu::uniform(live);
}

// Vector v is block v % k_blocks of sorted pair v / k_blocks.
__device__ __forceinline__ void load_down(const PairParams& params, DownControl& shared,
                                          const uint8_t* stages, int loader, int vectors, int first_column,
                                          int groups) {
  const int k_blocks = ceil_div(params.intermediate_size, kScaleBlock);
  const Scales& scales = params.down_scales;
  const float* row_scales = scales.data + first_column / kScaleBlock * scales.row_stride;
  Cursor stage;
#pragma unroll 1
  for (int first = 0; first < vectors; first += kMathWarps) {
    const int own = first + loader * kStripsPerLoader;
    int expert[kStripsPerLoader], k_block[kStripsPerLoader];
    bool read_again[kStripsPerLoader];
#pragma unroll
    for (int i = 0; i < kStripsPerLoader; ++i) {
      const int vector = min(own + i, vectors - 1);
      const int sorted = small_quotient(vector, k_blocks);
      expert[i] = shared.sorted[sorted].expert;
      read_again[i] = shared.sorted[sorted + 1].expert == expert[i];
      k_block[i] = vector - sorted * k_blocks;
    }
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      shared.ring.load(
          stage, stages, loader, vectors - own,
          [&](int i, uint32_t to, uint64_t* full) {
            ptx::cp_async_bulk_tensor(to, &params.down_map, k_block[i] * kScaleBlock,
                                      first_column + group * kStripRows, expert[i], full,
                                      read_again[i] ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst);
          },
          [&](int i, int) {
            return row_scales + expert[i] * scales.group_stride + k_block[i] * scales.col_stride;
          });
      stage.advance(params.stages);
      NG_TRACE(params, threadIdx.x == 256 && stage.slot == 0 && first * groups < 8 * params.stages, 8, 0);
    }
  }
  NG_TRACE(params, threadIdx.x == 256, 8, 8);
  ptx::cp_async_wait_all();
}

// One lane's sixteen hidden activations of a vector.
struct HiddenLane {
  float values[gpu::kLaneValues];
  float weight;
  int token;

  __device__ __forceinline__ void load(const PairParams& params, const DownControl& shared, int first,
                                       int vectors) {
    const int k_blocks = ceil_div(params.intermediate_size, kScaleBlock);
    const int vector = first + static_cast<int>(threadIdx.x / gpu::kGroupLanes);
    const int index = small_quotient(vector, k_blocks);
    const int channel = static_cast<int>((vector - index * k_blocks) * kScaleBlock +
                                         threadIdx.x % gpu::kGroupLanes * gpu::kLaneValues);
    *this = {{}, 0.0F, -1};
    if (vector >= vectors) return;
    const SortedPair sorted = shared.sorted[index];
    weight = sorted.weight;
    token = params.top_k.token_of(sorted.pair);
    if (channel >= params.intermediate_size) return;
    const auto* source =
        reinterpret_cast<const float4*>(params.hidden + sorted.pair * params.intermediate_size + channel);
#pragma unroll
    for (int i = 0; i < gpu::kLaneValues / 4; ++i) reinterpret_cast<float4*>(values)[i] = __ldca(source + i);
  }
};

__global__ void __maxnreg__(kDownRegisters) pair_down_kernel(const __grid_constant__ PairParams params) {
  ptx::griddepcontrol_launch_dependents();
  NG_TRACE(params, threadIdx.x == 256, 6, 0);
  auto& shared = *reinterpret_cast<DownControl*>(shared_memory);
  uint8_t* stages = shared_memory + kStripControlBytes + kDownVectorBytes;
  const int warp = gpu::warp_index();
  if (threadIdx.x == kMathWarps * 32) {
    ptx::prefetch_tensormap(&params.down_map);
    shared.ring.init();
  }
  const int vectors = sort_pairs(params, shared) * ceil_div(params.intermediate_size, kScaleBlock);
  const int first_column = static_cast<int>(blockIdx.x) * params.column_groups * kStripRows;
  const int groups = min(params.column_groups, (params.hidden_size - first_column) / kStripRows);
  NG_TRACE(params, threadIdx.x == 256, 7, 0);
  if (warp >= kMathWarps)
    return load_down(params, shared, stages, warp - kMathWarps, vectors, first_column, groups);

  // Each thread finishes four columns of one token.
  const int out_token = static_cast<int>(threadIdx.x) / (kMaxColumnGroups * 4);
  const int out_column = static_cast<int>(threadIdx.x) % (kMaxColumnGroups * 4) * 4;
  const bool writes = out_token < params.out.rows && out_column < groups * kStripRows;
  uint2 added{};
  if (writes && params.add.present()) {
    added = *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(params.add.data) +
                                            params.add.offset(0, out_token, first_column + out_column));
  }

  ptx::griddepcontrol_wait();
  NG_TRACE(params, threadIdx.x == 0, 9, 0);
  HiddenLane hidden;
  hidden.load(params, shared, 0, vectors);
  float2 sums[kMaxColumnGroups][kMaxDecodeTokens / 4] = {};  // lane t of a quad has tokens t, t + 4 ...
  Cursor stage;
  for (int round = 0; round * kVectorsAtOnce < vectors; ++round) {
    uint8_t* bytes = shared_memory + kStripControlBytes + round % 2 * kDownVectorBytes / 2;
    const gpu::QuantizedLane quantized = gpu::quantize_group(hidden.values, params.hidden_scale);
    store_vector(bytes, threadIdx.x / gpu::kGroupLanes, quantized.bytes);
    shared.vectors[round % 2][threadIdx.x / gpu::kGroupLanes] = {quantized.scale * hidden.weight,
                                                                 hidden.token};
    ptx::fence_proxy_async();
    hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
    sync_math_threads();
    NG_TRACE(params, threadIdx.x == 0 && round == 0, 10, 0);

#pragma unroll 1
    for (int first = 0; first < min(kVectorsAtOnce, vectors - round * kVectorsAtOnce); first += kMathWarps) {
      const Vector vector = shared.vectors[round % 2][first + warp];
#pragma unroll
      for (int group = 0; group < kMaxColumnGroups; ++group) {
        if (group >= groups) break;
        const float2 product =
            shared.ring.multiply(stage, stages, bytes + first * kScaleBlock, warp, vector.scale);
        stage.advance(params.stages);
#pragma unroll
        for (int i = 0; i < kMaxDecodeTokens / 4; ++i) {
          if (vector.token == 4 * i + lane_index() % 4)
            sums[group][i] = {sums[group][i].x + product.x, sums[group][i].y + product.y};
        }
      }
    }
  }
  NG_TRACE(params, threadIdx.x == 0, 11, 0);

  // The warps' sums meet in the stages.
  using WarpSums = float[kMathWarps][kMaxDecodeTokens][kMaxColumnGroups * kStripRows + 8];
  static_assert(sizeof(WarpSums) <= kMinStripStages * kStripStageBytes);
  auto& warp_sums = *reinterpret_cast<WarpSums*>(stages);
  sync_math_threads();
#pragma unroll
  for (int i = 0; i < kMaxDecodeTokens / 4; ++i) {
    if (4 * i >= params.out.rows) break;
#pragma unroll
    for (int group = 0; group < kMaxColumnGroups; ++group) {
      float* to = warp_sums[warp][4 * i + lane_index() % 4] + group * kStripRows + lane_index() / 4;
      to[0] = sums[group][i].x;
      to[8] = sums[group][i].y;
    }
  }
  sync_math_threads();
  if (!writes) return;
  float4 total{};
  for (const auto& of_warp : warp_sums) {
    const float4 part = *reinterpret_cast<const float4*>(&of_warp[out_token][out_column]);
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  *reinterpret_cast<uint2*>(static_cast<uint16_t*>(params.out.data) +
                            params.out.offset(0, out_token, first_column + out_column)) =
      gpu::finish_outputs(total, params.routed_scale, added, params.out.format);
  NG_TRACE(params, threadIdx.x == 0, 13, 0);
}

}  // namespace

void load_pair_kernels(int max_shared_bytes) {
  gpu::load_kernel(pair_up_kernel, max_shared_bytes);
  gpu::load_kernel(pair_down_kernel, max_shared_bytes);
}

void launch_pair_up(const PairParams& params, int blocks, void* stream) {
  const int bytes = pair_up_shared_bytes(params.hidden_size, params.stages);
  gpu::launch(pair_up_kernel, {static_cast<unsigned>(blocks), kStripThreads, bytes}, stream, params);
}

void launch_pair_down(const PairParams& params, void* stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(params.hidden_size, params.column_groups * kStripRows));
  gpu::launch(pair_down_kernel, {blocks, kStripThreads, pair_down_shared_bytes(params.stages)}, stream,
              params);
}

}  // namespace ng::sm90
