// Decode, down. A block owns some output columns and walks all the pairs, so the top-k sum needs no combine.
#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/pair_kernels.hpp"
#include "cuda/sm90/moe/strips.cuh"

namespace ng::sm90 {
namespace {

using gpu::lane_index;
using gpu::PairParams;

struct SortedPair {
  int16_t expert, pair;
  float weight;
};

struct Vector {
  float scale;
  int token;  // -1 past the last
};

struct DownControl {
  StripBarriers ring;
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
template <ng_format kFormat>
__device__ __forceinline__ void load_down(const PairParams& params, DownControl& shared,
                                          Strips<kFormat> strips, int loader, int vectors, int first_column,
                                          int groups) {
  const int k_blocks = ceil_div(params.gating.channels, kScaleBlock);
  const gpu::ScaleTable& scales = params.down_scales;
  const float* own_row = scales.at(0, first_column + lane_index() % kStripRows);
  const bool second_strip = lane_index() >= kStripRows;
  // A block's columns lie in one scale block.
  const int64_t group_step = (kStripRows >> scales.row_shift) * scales.row_stride;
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
    const float* scale = own_row + (second_strip ? expert[1] : expert[0]) * scales.group_stride +
                         (second_strip ? k_block[1] : k_block[0]) * scales.k_stride;
#pragma unroll 1
    for (int group = 0; group < groups; ++group, scale += group_step) {
      strips.load(loader, vectors - own, scale, [&](int i, uint32_t to, uint64_t* full) {
        ptx::cp_async_bulk_tensor(to, &params.down_map, k_block[i] * strips.kRowBytes,
                                  first_column + group * kStripRows, expert[i], full,
                                  read_again[i] ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst);
      });
    }
  }
  ptx::cp_async_wait_all();
}

// One lane's sixteen hidden activations of a vector.
struct HiddenLane {
  float values[gpu::kLaneValues];
  float weight;
  int token;

  __device__ __forceinline__ void load(const PairParams& params, const DownControl& shared, int first,
                                       int vectors) {
    const int k_blocks = ceil_div(params.gating.channels, kScaleBlock);
    const int vector = first + static_cast<int>(threadIdx.x / gpu::kGroupLanes);
    const int index = small_quotient(vector, k_blocks);
    const int channel = static_cast<int>((vector - index * k_blocks) * kScaleBlock +
                                         threadIdx.x % gpu::kGroupLanes * gpu::kLaneValues);
    *this = {{}, 0.0F, -1};
    if (vector >= vectors) return;
    const SortedPair sorted = shared.sorted[index];
    weight = sorted.weight;
    token = params.top_k.token_of(sorted.pair);
    if (channel >= params.gating.channels) return;
    const auto* source =
        reinterpret_cast<const float4*>(params.hidden + sorted.pair * params.gating.channels + channel);
#pragma unroll
    for (int i = 0; i < gpu::kLaneValues / 4; ++i) reinterpret_cast<float4*>(values)[i] = __ldca(source + i);
  }
};

// Each thread finishes four columns of one token.
struct OwnOutputs {
  int token, column;
  bool exist, adds;

  __device__ __forceinline__ OwnOutputs(const PairParams& params, int first_column, int groups) {
    const auto thread = static_cast<int>(gpu::thread_index());
    token = thread / (kMaxColumnGroups * 4);
    column = first_column + thread % (kMaxColumnGroups * 4) * 4;
    exist = token < params.out.rows && column < first_column + groups * kStripRows;
    adds = exist && params.add.present();
  }

  __device__ __forceinline__ uint2* in(const View& view) const {
    return reinterpret_cast<uint2*>(static_cast<uint16_t*>(view.data) + view.offset(0, token, column));
  }
};

template <ng_format kFormat>
__global__ void __maxnreg__(kDownRegisters) pair_down_kernel(const __grid_constant__ PairParams params) {
  ptx::griddepcontrol_launch_dependents();
  auto& shared = *reinterpret_cast<DownControl*>(shared_memory);
  uint8_t* stages = shared_memory + kStripControlBytes + kDownVectorBytes;
  Strips<kFormat> strips(shared.ring, stages, params.stages);
  const int warp = gpu::warp_index();
  if (threadIdx.x == kMathThreads) ptx::prefetch_tensormap(&params.down_map);
  init(shared.ring, warp);
  const int vectors = sort_pairs(params, shared) * ceil_div(params.gating.channels, kScaleBlock);
  const int first_column = static_cast<int>(blockIdx.x) * params.column_groups * kStripRows;
  const int groups = min(params.column_groups, (params.hidden_size - first_column) / kStripRows);
  if (warp >= kMathWarps)
    return load_down(params, shared, strips, warp - kMathWarps, vectors, first_column, groups);

  if (const OwnOutputs own(params, first_column, groups); own.adds) ptx::prefetch_l2(own.in(params.add));
  ptx::griddepcontrol_wait();
  HiddenLane hidden;
  hidden.load(params, shared, 0, vectors);
  float2 sums[kMaxColumnGroups][kMaxDecodeTokens / 4] = {};  // lane t of a quad has tokens t, t + 4 ...
  for (int round = 0; round * kVectorsAtOnce < vectors; ++round) {
    uint8_t* bytes = shared_memory + kStripControlBytes + round % 2 * kDownVectorBytes / 2;
    const gpu::QuantizedLane quantized =
        gpu::quantize_group(hidden.values, gpu::FixedScale(params.gating.static_scale));
    store_vector(bytes, threadIdx.x / gpu::kGroupLanes, quantized.bytes);
    shared.vectors[round % 2][threadIdx.x / gpu::kGroupLanes] = {quantized.scale * hidden.weight,
                                                                 hidden.token};
    ptx::fence_proxy_async();
    // int4 needs the registers for its weights meanwhile.
    if (kFormat != NG_INT4) hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
    sync_math_threads();

#pragma unroll 1
    for (int first = 0; first < min(kVectorsAtOnce, vectors - round * kVectorsAtOnce); first += kMathWarps) {
      const Vector vector = shared.vectors[round % 2][first + warp];
#pragma unroll
      for (int group = 0; group < kMaxColumnGroups; ++group) {
        if (group >= groups) break;
        const float2 product = strips.multiply(bytes + first * kScaleBlock, warp, vector.scale);
#pragma unroll
        for (int i = 0; i < kMaxDecodeTokens / 4; ++i) {
          if (vector.token == 4 * i + lane_index() % 4)
            sums[group][i] = {sums[group][i].x + product.x, sums[group][i].y + product.y};
        }
      }
    }
    if (kFormat == NG_INT4) hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
  }

  const OwnOutputs own(params, first_column, groups);
  const uint2 added = own.adds ? *own.in(params.add) : uint2{};

  // The warps' sums meet in the stages.
  using WarpSums = float[kMathWarps][kMaxDecodeTokens][kMaxColumnGroups * kStripRows + 8];
  static_assert(sizeof(WarpSums) <= kDownSumBytes);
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
  if (!own.exist) return;
  float4 total{};
  for (const auto& of_warp : warp_sums) {
    const float4 part = *reinterpret_cast<const float4*>(&of_warp[own.token][own.column - first_column]);
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  *own.in(params.out) = gpu::finish_outputs(total, params.routed_scale, added, params.out.format);
}

}  // namespace

void load_pair_down_kernels(int max_shared_bytes) {
  gpu::load_kernel(pair_down_kernel<NG_E4M3>, max_shared_bytes);
  gpu::load_kernel(pair_down_kernel<NG_INT4>, max_shared_bytes);
}

void launch_pair_down(const PairParams& params, ng_format weights, const gpu::Placement& placement) {
  const int blocks = ceil_div(params.hidden_size, params.column_groups * kStripRows);
  gpu::launch(weights == NG_INT4 ? pair_down_kernel<NG_INT4> : pair_down_kernel<NG_E4M3>,
              placement.grid(blocks, kBlockThreads, pair_down_shared_bytes(weights, params.stages)),
              placement.stream, params);
}

}  // namespace ng::sm90
