// The second kernel of a layer in decode (pair_up_kernel.cuh). A CTA owns some output columns and walks all
// the pairs in expert order, so the top-k sum stays in registers.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/mainloop/strips.cuh"

namespace ng::sm90::pair_down {

using gpu::PairParams;

struct SortedPair {
  int16_t expert, pair;
  float weight;
};

struct Vector {
  float scale;
  int token;  // -1 past the last
};

struct Control {
  StripBarriers ring;
  alignas(16) int keys[kMaxDecodePairs];
  SortedPair sorted[kMaxDecodePairs + 1];
  Vector vectors[2][kVectorsAtOnce];
};
static_assert(sizeof(Control) <= kStripControlBytes);

// Returns how many pairs have an expert. The up kernel has waited for the call's inputs before it let this
// one start.
__device__ __forceinline__ int sort_pairs(const PairParams& params, Control& shared) {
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
  return uniform(live);
}

// Vector v is K tile v % k_tiles of sorted pair v / k_tiles.
template <class Config>
__device__ __forceinline__ void produce(const PairParams& params, Control& shared, Strips<Config> strips,
                                        int producer, int vectors, int first_column, int n_strips) {
  const Divisor k_tiles = params.down_k_tiles;
  const gpu::ScaleTable& scales = params.down.weight_scales;
  const float* own_row = scales.at(0, first_column + lane_index() % kStripRows);
  const bool second_strip = lane_index() >= kStripRows;
  // A CTA's columns lie in one scale block.
  const int64_t strip_step = (kStripRows >> scales.row_shift) * scales.row_stride;
#pragma unroll 1
  for (int first = 0; first < vectors; first += kConsumerWarps) {
    const int own = first + producer * kStripsPerProducer;
    int expert[kStripsPerProducer], k_tile[kStripsPerProducer];
    bool read_again[kStripsPerProducer];
#pragma unroll
    for (int i = 0; i < kStripsPerProducer; ++i) {
      const int vector = min(own + i, vectors - 1);
      const int sorted = k_tiles.quotient(vector);
      expert[i] = shared.sorted[sorted].expert;
      read_again[i] = shared.sorted[sorted + 1].expert == expert[i];
      k_tile[i] = vector - sorted * k_tiles.value;
    }
    const float* scale = own_row + (second_strip ? expert[1] : expert[0]) * scales.group_stride +
                         (second_strip ? k_tile[1] : k_tile[0]) * scales.k_stride;
#pragma unroll 1
    for (int strip = 0; strip < n_strips; ++strip, scale += strip_step) {
      strips.load(producer, vectors - own, scale, [&](int i, uint32_t to, uint64_t* full) {
        ptx::cp_async_bulk_tensor(to, &params.down_map, k_tile[i] * strips.kRowBytes,
                                  first_column + strip * kStripRows, expert[i], full,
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

  __device__ __forceinline__ void load(const PairParams& params, const Control& shared, int first,
                                       int vectors) {
    const Divisor k_tiles = params.down_k_tiles;
    const int vector = first + static_cast<int>(threadIdx.x / gpu::kGroupLanes);
    const int index = k_tiles.quotient(vector);
    const int channel = static_cast<int>((vector - index * k_tiles.value) * kTileK +
                                         threadIdx.x % gpu::kGroupLanes * gpu::kLaneValues);
    *this = {{}, 0.0F, -1};
    if (vector >= vectors) return;
    const SortedPair sorted = shared.sorted[index];
    weight = sorted.weight;
    token = params.top_k.quotient(sorted.pair);
    if (channel >= params.down.k) return;
    const auto* source =
        reinterpret_cast<const float4*>(params.hidden + sorted.pair * params.down.k + channel);
#pragma unroll
    for (int i = 0; i < gpu::kLaneValues / 4; ++i) reinterpret_cast<float4*>(values)[i] = __ldca(source + i);
  }
};

// Each thread finishes four columns of one token.
struct OwnOutputs {
  int token, column;
  bool exist, adds;

  __device__ __forceinline__ OwnOutputs(const PairParams& params, int first_column, int n_strips) {
    const auto thread = static_cast<int>(gpu::thread_index());
    token = thread / (kMaxDownStrips * 4);
    column = first_column + thread % (kMaxDownStrips * 4) * 4;
    exist = token < params.out.rows && column < first_column + n_strips * kStripRows;
    adds = exist && params.add.present();
  }

  __device__ __forceinline__ uint2* in(const View& view) const {
    return reinterpret_cast<uint2*>(static_cast<uint16_t*>(view.data) + view.offset(0, token, column));
  }
};

using Sums = float2[kMaxDownStrips][kMaxDecodeTokens / 4];  // lane t of a quad has tokens t, t + 4 ...

// Quantises the hidden activations a round of vectors at a time, and multiplies each by its strips.
template <class Config>
__device__ __forceinline__ void consume(const PairParams& params, Control& shared, Strips<Config> strips,
                                        int warp, int vectors, int n_strips, Sums& sums) {
  HiddenLane hidden;
  hidden.load(params, shared, 0, vectors);
  for (int round = 0; round * kVectorsAtOnce < vectors; ++round) {
    uint8_t* bytes = shared_memory + kStripControlBytes + round % 2 * kDownVectorBytes / 2;
    const gpu::QuantizedLane quantized =
        gpu::quantize_group(hidden.values, gpu::FixedScale(params.up.epilogue.hidden_scale));
    store_vector(bytes, threadIdx.x / gpu::kGroupLanes, quantized.bytes);
    shared.vectors[round % 2][threadIdx.x / gpu::kGroupLanes] = {quantized.scale * hidden.weight,
                                                                 hidden.token};
    ptx::fence_proxy_async();
    // Decoded weights need the registers meanwhile.
    if (!Config::kNeedsDecoding) hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
    sync_consumers();

#pragma unroll 1
    for (int first = 0; first < min(kVectorsAtOnce, vectors - round * kVectorsAtOnce);
         first += kConsumerWarps) {
      const Vector vector = shared.vectors[round % 2][first + warp];
#pragma unroll
      for (int strip = 0; strip < kMaxDownStrips; ++strip) {
        if (strip >= n_strips) break;
        const float2 result = strips.multiply(bytes + first * kTokenBytes, warp, vector.scale);
#pragma unroll
        for (int i = 0; i < kMaxDecodeTokens / 4; ++i) {
          if (vector.token == 4 * i + lane_index() % 4)
            sums[strip][i] = {sums[strip][i].x + result.x, sums[strip][i].y + result.y};
        }
      }
    }
    if (Config::kNeedsDecoding) hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
  }
}

// The warps' sums meet in the stages.
__device__ __forceinline__ void add_up_and_store(const PairParams& params, const OwnOutputs& own,
                                                 const Sums& sums, int warp, int first_column,
                                                 uint8_t* stages) {
  const uint2 added = own.adds ? *own.in(params.add) : uint2{};
  using WarpSums = float[kConsumerWarps][kMaxDecodeTokens][kMaxDownStrips * kStripRows + 8];
  static_assert(sizeof(WarpSums) <= kDownSumBytes);
  auto& warp_sums = *reinterpret_cast<WarpSums*>(stages);
  sync_consumers();
#pragma unroll
  for (int i = 0; i < kMaxDecodeTokens / 4; ++i) {
    if (4 * i >= params.out.rows) break;
#pragma unroll
    for (int strip = 0; strip < kMaxDownStrips; ++strip) {
      float* to = warp_sums[warp][4 * i + lane_index() % 4] + strip * kStripRows + lane_index() / 4;
      to[0] = sums[strip][i].x;
      to[8] = sums[strip][i].y;
    }
  }
  sync_consumers();
  if (!own.exist) return;
  float4 total{};
  for (const auto& of_warp : warp_sums) {
    const float4 part = *reinterpret_cast<const float4*>(&of_warp[own.token][own.column - first_column]);
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  *own.in(params.out) = gpu::finish_outputs(total, params.routed_scale, added, params.out.dtype);
}

template <class Config>
__global__ void __maxnreg__(kDownRegisters) kernel(const __grid_constant__ PairParams params) {
  ptx::griddepcontrol_launch_dependents();
  auto& shared = *reinterpret_cast<Control*>(shared_memory);
  uint8_t* stages = shared_memory + kStripControlBytes + kDownVectorBytes;
  Strips<Config> strips(shared.ring, stages, params.stages);
  const int warp = gpu::warp_index();
  if (threadIdx.x == kConsumerThreads) ptx::prefetch_tensormap(&params.down_map);
  init(shared.ring, warp);
  const int vectors = sort_pairs(params, shared) * params.down_k_tiles.value;
  const int first_column = static_cast<int>(blockIdx.x) * params.strips * kStripRows;
  const int n_strips = min(params.strips, (params.down.n - first_column) / kStripRows);
  if (warp >= kConsumerWarps)
    return produce(params, shared, strips, warp - kConsumerWarps, vectors, first_column, n_strips);

  if (const OwnOutputs own(params, first_column, n_strips); own.adds) ptx::prefetch_l2(own.in(params.add));
  ptx::griddepcontrol_wait();
  Sums sums = {};
  consume(params, shared, strips, warp, vectors, n_strips, sums);
  add_up_and_store(params, OwnOutputs(params, first_column, n_strips), sums, warp, first_column, stages);
}

}  // namespace ng::sm90::pair_down
