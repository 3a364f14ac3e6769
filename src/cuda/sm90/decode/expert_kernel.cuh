// A layer in decode that reads each expert once, however many tokens pick it. A tile is up to eight of an
// expert's pairs by so few weight rows that even one token's experts keep memory busy. This kernel runs
// twice, for gate and up and then for down. Its steps, in order:
//
//   1. every warp finds the CTA's tiles (expert_tiles.cuh)
//   2. the producer warps stream those tiles' weights
//   3. the consumers quantise all of K for a tile's rows, unless the last tile had the same
//   4. they multiply, and 5. store
//   6. those of down sum over top-k (expert_combine.cuh)
//
// In FP8 every sum has the order that it has in moe_kernel.cuh, and so the same bits.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/decode/expert_combine.cuh"
#include "cuda/sm90/decode/expert_tiles.cuh"
#include "cuda/sm90/decode/strips.cuh"
#include "cuda/sm90/decode/vectors.cuh"

namespace ng::sm90::by_expert {

inline constexpr int kGroupWarps = kConsumerWarps / 2;

// An up stage is two K tiles of 32 channels. A down stage is one K tile of 128 weight rows.
template <class Config>
inline constexpr bool kIsUp = Config::kFamily == Family::kDecodeUp;

// Each warpgroup decodes one of an up stage's K tiles. FP8 needs no decoding, and the first takes both.
template <class Config>
inline constexpr int kOwnKTiles = kIsUp<Config> && !Config::kNeedsDecoding ? 2 : 1;

struct Control {
  StripBarriers ring;
  Sorted sorted;
  Share share;
  uint32_t largest_magnitudes[kExpertTileM];
  float4 second_sums[2][kGroupWarps * gpu::kLanes];  // of a split K, for every other tile
};
static_assert(sizeof(Control) <= kExpertControlBytes);

// Vector 8k + r is K tile k of the tile's row r. Rows past its last keep what they held, and reach only sums
// that nobody stores.
struct Vectors {
  uint8_t* bytes;
  float* scales;
};

// ---- 2. The producers

// Where a tile's weights come from.
struct WeightSource {
  const CUtensorMap* map;
  int expert;
  ptx::L2Policy policy;

  // L2 fetches 256 bytes of a row, which is more than a stage of 4-bit weights takes.
  template <class Config>
  __device__ __forceinline__ static WeightSource of(const DecodeParams& params, const Tile& tile) {
    const bool shared = tile.expert == params.shared_id;
    const bool read_again = Config::kRowBytes < kTileK || params.straddles || tile.shares_weights();
    return {shared ? &params.shared_map : &params.map, shared ? 0 : tile.expert,
            read_again ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst};
  }
};

template <class Config>
__device__ __forceinline__ void produce_up(const DecodeParams& params, Tile tile, Strips<Config> strips,
                                           int producer) {
  const int k_tiles = params.k_tiles.value;
  int stages_left = tile.left * ceil_div(k_tiles, 2);
#pragma unroll 1
  for (; tile.left > 0; tile.advance()) {
    const auto source = WeightSource::of<Config>(params, tile);
    const int channel = tile.n_tile * kExpertTileChannels + producer % 2 * kStripRows;
    const auto row = RowSources::of(
        params, tile.expert, own_weight_row(params.epilogue, channel + lane_index() / kStripRows * 8), 0);
#pragma unroll 1
    for (int first = 0; first < k_tiles; first += 2) {
      const int k_tile = first + producer / 2;
      const bool live = k_tile < k_tiles && channel < params.epilogue.channels;
      strips.load(producer, live ? kStripsPerProducer : 0, row.after(params, k_tile), k_tile,
                  [&](int i, uint32_t to, uint64_t* full) {
                    ptx::cp_async_bulk_tensor(to, source.map, k_tile * Config::kRowBytes, channel + 8 * i, 0,
                                              source.expert, full, source.policy);
                  });
      if (--stages_left <= params.pdl_trigger) ptx::griddepcontrol_launch_dependents();
    }
  }
}

template <class Config>
__device__ __forceinline__ void produce_down(const DecodeParams& params, Tile tile, Strips<Config> strips,
                                             int producer) {
#pragma unroll 1
  for (; tile.left > 0; tile.advance()) {
    const auto source = WeightSource::of<Config>(params, tile);
    const int first = tile.n_tile * kHalfN + producer * kStripsPerProducer * kStripRows;
    const auto row = RowSources::of(params, tile.expert, first + lane_index(), 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < params.k_tiles.value; ++k_tile) {
      strips.load(producer, (params.n - first) / kStripRows, row.after(params, k_tile), k_tile,
                  [&](int i, uint32_t to, uint64_t* full) {
                    ptx::cp_async_bulk_tensor(to, source.map, k_tile * Config::kRowBytes,
                                              first + i * kStripRows, source.expert, full, source.policy);
                  });
    }
  }
}

// ---- 3. The vectors

// Every warp but the producers, which come last, helps to make them.
template <bool kUp>
__device__ __forceinline__ void sync_quantizers() {
  ptx::bar_sync(2, quantizer_warps(kUp) * gpu::kLanes);
}

// The one that a thread helps to make, in a round that starts at `first`. They go row by row.
struct OwnVector {
  bool live;
  int row, k_tile;

  __device__ __forceinline__ OwnVector(const DecodeParams& params, const Tile& tile, int first) {
    const int index = first + static_cast<int>(threadIdx.x / gpu::kGroupLanes);
    row = params.k_tiles.quotient(index);
    k_tile = index - row * params.k_tiles.value;
    live = row < tile.rows;
    if (!live) row = 0;
  }

  __device__ __forceinline__ int index() const { return k_tile * kExpertTileM + row; }

  __device__ __forceinline__ void load(gpu::TokenLane& lane, const DecodeParams& params,
                                       const Tile& tile) const {
    if (live)
      lane.load(params.inputs, params.top_k.quotient(tile.pair_of(row)),
                k_tile * kTileK + threadIdx.x % gpu::kGroupLanes * gpu::kLaneValues);
  }

  __device__ __forceinline__ void store_scale(const Vectors& vectors, float scale) const {
    if (live && threadIdx.x % gpu::kGroupLanes == 0) vectors.scales[index()] = scale;
  }
};

// Calls use(vector, its loaded lane) for all of a tile's tokens. The loads queue behind the weights', so
// several are in flight.
template <class Use>
__device__ __forceinline__ void for_token_vectors(const DecodeParams& params, const Tile& tile, Use use) {
  constexpr int kInFlight = 4, kAtOnce = quantizer_warps(true) * gpu::kLanes / gpu::kGroupLanes;
  const int count = tile.rows * params.k_tiles.value;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight * kAtOnce) {
    gpu::TokenLane lanes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      OwnVector(params, tile, first + i * kAtOnce).load(lanes[i], params, tile);
      // One copy of the code, since it comes from L2 line by line.
#pragma unroll 1
    for (int at = first; at < min(count, first + kInFlight * kAtOnce); at += kAtOnce) {
      use(OwnVector(params, tile, at), lanes[0]);
#pragma unroll
      for (int i = 1; i < kInFlight; ++i) lanes[i - 1] = lanes[i];
    }
  }
}

template <class Config>
__device__ __forceinline__ void make_token_vectors(const DecodeParams& params, Control& shared,
                                                   const Tile& tile, const Vectors& vectors) {
  const gpu::Inputs& inputs = params.inputs;
  const bool by_row = !Config::kWeightOnly && inputs.row_scales;
  if (by_row) {
    if (threadIdx.x < kExpertTileM) shared.largest_magnitudes[threadIdx.x] = 0;
    sync_quantizers<true>();
    for_token_vectors(params, tile, [&](const OwnVector& own, gpu::TokenLane& lane) NG_INLINE {
      const float largest =
          gpu::max_over_lanes(static_cast<float>(lane.largest_magnitude()), gpu::kGroupLanes);
      if (threadIdx.x % gpu::kGroupLanes == 0)
        atomicMax(shared.largest_magnitudes + own.row, static_cast<uint32_t>(largest));
    });
    sync_quantizers<true>();
  }
  for_token_vectors(params, tile, [&](const OwnVector& own, gpu::TokenLane& lane) NG_INLINE {
    const gpu::FixedScale fixed = by_row ? gpu::row_scale(inputs, shared.largest_magnitudes[own.row])
                                         : gpu::FixedScale(inputs.token_scale.of(tile.expert));
    const float factor =
        inputs.weight_on_input ? gpu::router_weight(inputs, params.top_k, tile.pair_of(own.row)) : 1.0F;
    own.store_scale(vectors,
                    store_token<Config>(vectors.bytes, own.index(), own.live, lane, inputs, fixed, factor));
  });
}

template <class Config>
__device__ __forceinline__ void make_hidden_vectors(const DecodeParams& params, const Tile& tile,
                                                    const Vectors& vectors) {
#pragma unroll 1
  for (int first = 0; first < tile.rows * params.k_tiles.value; first += kVectorsAtOnce) {
    const OwnVector own(params, tile, first);
    float values[gpu::kLaneValues] = {};
    if (own.live) load_activations(values, params, tile.pair_of(own.row), own.k_tile);
    own.store_scale(vectors, store_activations<Config>(vectors.bytes, own.index(), own.live, values,
                                                       params.epilogue.hidden_scale.of(tile.expert)));
  }
}

// ---- 4. The main loop. Lane 4g + t has its strip's rows g and g + 8, times the tile's rows 2t and 2t + 1.

template <class Config>
__device__ __forceinline__ void multiply(float (&sums)[4], const DecodeParams& params, Strips<Config>& strips,
                                         const Vectors& vectors, int warp) {
  using Products = typename Strips<Config>::Products;
  constexpr int kOwn = kOwnKTiles<Config>;
  const int k_tiles = params.k_tiles.value;
  const bool late = !Config::kGroupScaled && params.late_scales;
  float2 late_scales;
#pragma unroll 1
  for (int first = 0; first < k_tiles; first += kIsUp<Config> ? 2 : 1) {
    const int k_tile = first + (kIsUp<Config> && kOwn == 1 ? warp / kGroupWarps : 0);
    Products products[kOwn];
    float2 token_scales[kOwn];
    strips.barriers.wait_full(strips);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int vector = (k_tile + i) * kExpertTileM;
      strips.start(products[i], vectors.bytes + vector * strips.kVectorBytes, warp + i * kGroupWarps, 1.0F);
      token_scales[i] = Config::kWeightOnly
                            ? float2{1.0F, 1.0F}
                            : reinterpret_cast<const float2*>(vectors.scales + vector)[threadIdx.x % 4];
    }
#pragma unroll
    for (Products& of_k_tile : products) of_k_tile.wait();
    strips.leave();

    late_scales = products[0].scales[0];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (k_tile + i >= k_tiles) break;
#pragma unroll
      for (int at = 0; at < 4 * Products::kCount; ++at) {
        const float2 rows = late ? float2{1.0F, 1.0F} : products[i].scales[at / 4];
        const float scale =
            (at % 4 < 2 ? rows.x : rows.y) * (at % 2 == 0 ? token_scales[i].x : token_scales[i].y);
        sums[at % 4] = fmaf(products[i].accum[at / 4][at % 4], scale, sums[at % 4]);
      }
    }
  }
  if (late) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = __fmul_rn(sums[i], i < 2 ? late_scales.x : late_scales.y);
  }
}

// Afterwards the first warpgroup has the totals.
__device__ __forceinline__ void add_second_sums(float (&sums)[4], Control& shared, const Tile& tile,
                                                int warp) {
  float4& second = shared.second_sums[tile.left % 2][threadIdx.x % (kGroupWarps * gpu::kLanes)];
  if (warp >= kGroupWarps) second = {sums[0], sums[1], sums[2], sums[3]};
  sync_consumers();
  const float4 four = second;
  sums[0] += four.x;
  sums[1] += four.y;
  sums[2] += four.z;
  sums[3] += four.w;
}

// ---- 5. The epilogues

// A thread's channel, or the first of its two columns of the output.
template <class Config>
__device__ __forceinline__ int own_column(const Tile& tile, int warp) {
  const int first =
      kIsUp<Config> ? tile.n_tile * kExpertTileChannels + 8 * warp : tile.n_tile * kHalfN + kStripRows * warp;
  return first + static_cast<int>(threadIdx.x % gpu::kLanes / 4);
}

__device__ __forceinline__ void store_hidden(float (&sums)[4], const DecodeParams& params, const Tile& tile,
                                             int channel) {
  const gpu::Epilogue& epilogue = params.epilogue;
  gpu::with_formula(epilogue.gate, [&](auto formula) NG_INLINE {
#pragma unroll
    for (int i = 0; i < 2; ++i) sums[i] = gpu::gated<formula()>(sums[i], sums[2 + i], epilogue.gate);
  });
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * (threadIdx.x % 4) + i;
    if (row < tile.rows) params.hidden[tile.pair_of(row) * epilogue.channels + channel] = sums[i];
  }
}

__device__ __forceinline__ void store_expert_outputs(const float (&sums)[4], const DecodeParams& params,
                                                     const Tile& tile, int column) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * (threadIdx.x % 4) + i;
    if (row >= tile.rows) break;
    uint16_t* to = params.expert_outputs + tile.pair_of(row) * params.n + column;
    const uint32_t two = gpu::pack_bf16(sums[i], sums[2 + i]);
    to[0] = two;
    to[8] = two >> 16;
  }
}

template <class Config>
__device__ __forceinline__ void consume(const DecodeParams& params, Control& shared, Tile tile,
                                        Strips<Config> strips, const Vectors& vectors, int warp) {
  constexpr bool kUp = kIsUp<Config>;
  const gpu::Epilogue& epilogue = params.epilogue;
#pragma unroll 1
  for (; tile.left > 0; tile.advance()) {
    if (tile.has_new_rows) {
      sync_quantizers<kUp>();  // every MMA has finished with the last ones
      if constexpr (kUp) make_token_vectors<Config>(params, shared, tile, vectors);
      if constexpr (!kUp) make_hidden_vectors<Config>(params, tile, vectors);
      ptx::fence_proxy_async();
      sync_quantizers<kUp>();
    }
    if (warp >= kConsumerWarps / kOwnKTiles<Config>) continue;

    const int column = own_column<Config>(tile, warp);
    const bool stores = kUp ? warp < kGroupWarps && column < epilogue.channels : column < params.n;
    gpu::StoredBias biases[2];
    if (epilogue.bias != nullptr && stores) {
      const int row = kUp ? column * epilogue.channel_step : column;
      biases[0].load(epilogue, tile.expert, row);
      biases[1].load(epilogue, tile.expert, row + (kUp ? epilogue.up_offset : 8));
    }
    float sums[4] = {};
    multiply(sums, params, strips, vectors, warp);
    if constexpr (kUp && kOwnKTiles<Config> == 1) add_second_sums(sums, shared, tile, warp);
    if (epilogue.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += biases[i / 2].value(epilogue);
    }
    if (stores)
      kUp ? store_hidden(sums, params, tile, column) : store_expert_outputs(sums, params, tile, column);
    __syncwarp();
  }
}

template <class Config>
__global__ void __launch_bounds__(expert_threads(kIsUp<Config>), 1)
    kernel(const __grid_constant__ DecodeParams params) {
  constexpr bool kUp = kIsUp<Config>;
  constexpr KernelKind kKind = Strips<Config>::kKind;
  if (!kUp && params.pdl_trigger != kNoTrigger) ptx::griddepcontrol_launch_dependents();
  uint8_t* memory = shared_memory_in_register();
  auto& shared = *reinterpret_cast<Control*>(memory);
  const Vectors vectors{memory + kExpertControlBytes,
                        reinterpret_cast<float*>(memory + expert_first_scale(kKind, params.k_tiles.value))};
  const Strips<Config> strips(shared.ring, params, memory + expert_first_stage(kKind, params.k_tiles.value));
  const int warp = gpu::warp_index();
  constexpr int kFirstProducer = quantizer_warps(kUp);
  if (warp < kCtaWarps) init(shared.ring, warp, kConsumerWarps / kOwnKTiles<Config>);
  if (threadIdx.x == kFirstProducer * gpu::kLanes) ptx::prefetch_tensormap(&params.map);
  if (kUp && warp == 0) prefetch_shared_expert(params);

  // The down kernel has the call's inputs from the up kernel's wait.
  const int m_tiles = sort_pairs(params, shared.sorted, [] {
    if (kUp) wait_for_inputs();
  });
  const Tile tile(params, shared.sorted, m_tiles);
  if (warp >= kFirstProducer) {
    if constexpr (kUp) produce_up(params, tile, strips, warp - kFirstProducer);
    if constexpr (!kUp) produce_down(params, tile, strips, warp - kFirstProducer);
    return ptx::cp_async_wait_all();
  }
  if constexpr (kUp) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *params.progress = 0;
    consume(params, shared, tile, strips, vectors, warp);
  } else {
    ptx::griddepcontrol_wait();
    count_start(params);
    consume(params, shared, tile, strips, vectors, warp);
    combine(params, shared.share, warp);
  }
}

}  // namespace ng::sm90::by_expert
