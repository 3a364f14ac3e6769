// The second kernel of a layer in decode (pair_up_kernel.cuh). A CTA owns some output columns and walks all
// the pairs in expert order, so the top-k sum stays in registers.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/decode/strips.cuh"
#include "cuda/sm90/decode/vectors.cuh"

namespace ng::sm90::pair_down {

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

// Returns how many pairs have an expert. The routing comes from the up kernel's wait_for_inputs.
__device__ __forceinline__ int sort_pairs(const DecodeParams& params, Control& shared) {
  constexpr int kLast = kMaxExperts * kMaxDecodePairs;
  const int pair = static_cast<int>(threadIdx.x);
  int expert = -1;
  float weight = 0.0F;
  if (pair < params.pairs) {
    weight = params.inputs.weight_on_input ? 1.0F : gpu::router_weight(params.inputs, params.top_k, pair);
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
__device__ __forceinline__ void produce(const DecodeParams& params, Control& shared, Strips<Config> strips,
                                        int producer, int vectors, int first_column, int n_strips) {
  const Divisor k_tiles = params.k_tiles;
  const bool second_strip = lane_index() >= kStripRows;
  const int own_row = first_column + lane_index() % kStripRows;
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
      read_again[i] = params.straddles || shared.sorted[sorted + 1].expert == expert[i];
      k_tile[i] = vector - sorted * k_tiles.value;
    }
    const int own_k_tile = second_strip ? k_tile[1] : k_tile[0];
    const int own_expert = second_strip ? expert[1] : expert[0];
#pragma unroll 1
    for (int strip = 0; strip < n_strips; ++strip) {
      const auto from = RowSources::of(params, own_expert, own_row + strip * kStripRows, own_k_tile);
      strips.load(producer, vectors - own, from, own_k_tile, [&](int i, uint32_t to, uint64_t* full) {
        const bool is_shared = expert[i] == params.shared_id;
        ptx::cp_async_bulk_tensor(to, is_shared ? &params.shared_map : &params.map,
                                  k_tile[i] * strips.kRowBytes, first_column + strip * kStripRows,
                                  is_shared ? 0 : expert[i], full,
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
  int token;  // -1 past the last vector
  int expert;

  __device__ __forceinline__ void load(const DecodeParams& params, const Control& shared, int first,
                                       int vectors) {
    const Divisor k_tiles = params.k_tiles;
    const int vector = first + static_cast<int>(threadIdx.x / gpu::kGroupLanes);
    const int index = k_tiles.quotient(vector);
    *this = {{}, 0.0F, -1, 0};
    if (vector >= vectors) return;
    const SortedPair sorted = shared.sorted[index];
    weight = sorted.weight;
    expert = sorted.expert;
    token = params.top_k.quotient(sorted.pair);
    load_activations(values, params, sorted.pair, vector - index * k_tiles.value);
  }
};

// Each thread finishes four columns of one token.
struct OwnOutputs {
  int token, column;
  bool exist, adds;

  __device__ __forceinline__ OwnOutputs(const DecodeParams& params, int first_column, int n_strips) {
    const auto thread = static_cast<int>(gpu::thread_index());
    token = thread / (kMaxDownStrips * 4);
    column = first_column + thread % (kMaxDownStrips * 4) * 4;
    exist = token < params.tokens && column < first_column + n_strips * kStripRows;
    adds = exist && params.add != nullptr;
  }

  __device__ __forceinline__ const uint2* added(const DecodeParams& params) const {
    return reinterpret_cast<const uint2*>(params.add + token * params.add_stride + column);
  }
  __device__ __forceinline__ uint2* out(const DecodeParams& params) const {
    return reinterpret_cast<uint2*>(params.out + token * params.out_stride + column);
  }
};

template <int kOwnTokens>
using Sums = float2[kMaxDownStrips][kOwnTokens];  // lane t of a quad has tokens t, t + 4 ...

template <int kOwnTokens>
__device__ __forceinline__ void add_to_token(float2 (&sums)[kOwnTokens], int token, float2 value) {
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    if (token == 4 * i + lane_index() % 4) sums[i] = {sums[i].x + value.x, sums[i].y + value.y};
  }
}

// The warps share out the pairs.
template <int kOwnTokens>
__device__ __forceinline__ void add_biases(const DecodeParams& params, const Control& shared, int warp,
                                           int pairs, int first_column, int n_strips,
                                           Sums<kOwnTokens>& sums) {
#pragma unroll 1
  for (int index = warp; index < pairs; index += kConsumerWarps) {
    const SortedPair sorted = shared.sorted[index];
    const int token = params.top_k.quotient(sorted.pair);
    const gpu::Epilogue& epilogue = params.epilogue;
    gpu::StoredBias biases[kMaxDownStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kMaxDownStrips; ++i)
      biases[i / 2][i % 2].load(epilogue, sorted.expert,
                                first_column + min(i, 2 * n_strips - 1) * 8 + lane_index() / 4);
#pragma unroll
    for (int strip = 0; strip < kMaxDownStrips; ++strip)
      add_to_token(sums[strip], token,
                   {sorted.weight * biases[strip][0].value(epilogue),
                    sorted.weight * biases[strip][1].value(epilogue)});
  }
}

// Quantises the hidden activations a round of vectors at a time, and multiplies each by its strips.
template <class Config, int kOwnTokens>
__device__ __forceinline__ void consume(const DecodeParams& params, Control& shared, Strips<Config> strips,
                                        int warp, int vectors, int n_strips, Sums<kOwnTokens>& sums) {
  HiddenLane hidden;
  hidden.load(params, shared, 0, vectors);
  for (int round = 0; round * kVectorsAtOnce < vectors; ++round) {
    uint8_t* bytes = reinterpret_cast<uint8_t*>(&shared) + kStripControlBytes +
                     round % 2 * kVectorsAtOnce * strips.kVectorBytes;
    const float scale = store_activations<Config>(bytes, threadIdx.x / gpu::kGroupLanes, true, hidden.values,
                                                  params.epilogue.hidden_scale.of(hidden.expert));
    shared.vectors[round % 2][threadIdx.x / gpu::kGroupLanes] = {scale * hidden.weight, hidden.token};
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
        add_to_token(sums[strip], vector.token,
                     from_quad_lane(strips.multiply(bytes + first * strips.kVectorBytes, warp, vector.scale),
                                    warp / 2));
      }
    }
    if (Config::kNeedsDecoding) hidden.load(params, shared, (round + 1) * kVectorsAtOnce, vectors);
  }
}

// The warps' sums meet in the stages.
template <int kOwnTokens>
__device__ __forceinline__ void add_up_and_store(const DecodeParams& params, const OwnOutputs& own,
                                                 const Sums<kOwnTokens>& sums, int warp, int first_column,
                                                 uint8_t* stages) {
  const uint2 added = own.adds ? *own.added(params) : uint2{};
  using WarpSums = float[kConsumerWarps][kMaxDecodeTokens][kMaxDownStrips * kStripRows + 8];
  static_assert(sizeof(WarpSums) <= kDownSumBytes);
  auto& warp_sums = *reinterpret_cast<WarpSums*>(stages);
  sync_consumers();
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    if (4 * i >= params.tokens) break;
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
  *own.out(params) = gpu::finish_outputs(total, params.routed_scale, added, params.out_dtype);
}

template <class Config>
__global__ void __maxnreg__(kDownRegisters) kernel(const __grid_constant__ DecodeParams params) {
  ptx::griddepcontrol_launch_dependents();
  uint8_t* memory = shared_memory_in_register();
  auto& shared = *reinterpret_cast<Control*>(memory);
  uint8_t* stages = memory + kStripControlBytes + down_vector_bytes(Strips<Config>::kKind);
  Strips<Config> strips(shared.ring, params, stages);
  const int warp = gpu::warp_index();
  if (threadIdx.x == kConsumerThreads) ptx::prefetch_tensormap(&params.map);
  init(shared.ring, warp);
  const int pairs = sort_pairs(params, shared), vectors = pairs * params.k_tiles.value;
  const int first_column = static_cast<int>(blockIdx.x) * params.strips * kStripRows;
  const int n_strips = min(params.strips, (params.n - first_column) / kStripRows);
  if (warp >= kConsumerWarps)
    return produce(params, shared, strips, warp - kConsumerWarps, vectors, first_column, n_strips);

  if (const OwnOutputs own(params, first_column, n_strips); own.adds) ptx::prefetch_l2(own.added(params));
  Sums<Config::kMostRows / 4> sums = {};
  if (params.epilogue.bias != nullptr) add_biases(params, shared, warp, pairs, first_column, n_strips, sums);
  ptx::griddepcontrol_wait();
  consume(params, shared, strips, warp, vectors, n_strips, sums);
  add_up_and_store(params, OwnOutputs(params, first_column, n_strips), sums, warp, first_column, stages);
}

}  // namespace ng::sm90::pair_down
