// A layer in decode, where latency is all that separates it from the roofline. Each (token, expert) pair is a
// GEMV, so there is no sort kernel, no counter and no combine: this kernel and the down kernel work out their
// share from the ids and start streaming. A CTA of each fits one SM, and the down weights load while this
// kernel drains.
//
// Gate and up: the CTAs are dealt out to the pairs, and each takes a run of its pair's channels, eight at a
// time. Pairs with the same expert read it at the same time, once from memory.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/decode/strips.cuh"
#include "cuda/sm90/decode/vectors.cuh"

namespace ng::sm90::pair_up {

using gpu::kWholeWarp;

constexpr int kPairsPerLane = kMaxDecodePairs / 32;

struct Share {
  int pair, expert;
  int begin, end;  // channels
  bool shares_expert;
};

struct Control {
  StripBarriers ring;
  Share share;
  uint32_t largest_magnitudes[kConsumerWarps];
  float token_scales[kMaxDecodeKTiles];
  float2 warp_sums[kConsumerWarps][kConsumerWarps][kStripRows / 2];
};
static_assert(sizeof(Control) <= kStripControlBytes);

// The first load waits for four of these. Exact below 2^20, and beyond that still rising with the dividend.
__device__ __forceinline__ int quick_quotient(int dividend, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
}

// Every producer warp works this out for itself, which saves a barrier.
__device__ __forceinline__ Share find_share(const DecodeParams& params) {
  int64_t offsets[kPairsPerLane];
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i)
    offsets[i] = gpu::pair_offset(params.top_k, params.inputs.ids, 32 * i + lane_index());
  wait_for_inputs();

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

  const int pair_ctas = quick_quotient(gridDim.x, max(live, 1U));
  const int own_rank = quick_quotient(blockIdx.x, pair_ctas), part = blockIdx.x - own_rank * pair_ctas;
  int found = -1;
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i) {
    if (experts[i] >= 0 && rank[i] == own_rank) found = (32 * i + lane_index()) * kMaxExperts + experts[i];
  }
  found = __reduce_max_sync(kWholeWarp, found);
  if (found < 0) return {};

  Share share{found / kMaxExperts, found % kMaxExperts};
  const int strips = params.epilogue.channels / 8;
  share.begin = 8 * uniform(quick_quotient(strips * part, pair_ctas));
  share.end = 8 * uniform(part + 1 == pair_ctas ? strips : quick_quotient(strips * (part + 1), pair_ctas));
  int users = 0;
  for (const int expert : experts) users += expert == share.expert ? 1 : 0;
  share.shares_expert = __reduce_add_sync(kWholeWarp, users) > 1;
  return share;
}

// From one producer warp to the consumers.
constexpr int kShareBarrier = 2, kShareThreads = kConsumerThreads + gpu::kLanes;

__device__ __forceinline__ void publish(Control& shared, const Share& share) {
  if (lane_index() == 0) shared.share = share;
  __syncwarp();
  ptx::barrier_arrive(kShareBarrier, kShareThreads);
}

__device__ __forceinline__ Share receive(const Control& shared) {
  ptx::barrier_sync(kShareBarrier, kShareThreads);
  const Share& share = shared.share;
  return {uniform(share.pair), uniform(share.expert), uniform(share.begin), uniform(share.end)};
}

template <class Config>
__device__ __forceinline__ void produce(const DecodeParams& params, const Share& share, Strips<Config> strips,
                                        int producer) {
  const int k_tiles = params.k_tiles.value;
  const auto policy =
      share.shares_expert || params.straddles ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  const int own_strip = lane_index() / kStripRows;
  const bool shared = share.expert == params.shared_id;
  const CUtensorMap* map = shared ? &params.shared_map : &params.map;
  int left = (share.end - share.begin) / 8 * ceil_div(k_tiles, kConsumerWarps);
  for (int channel = share.begin; channel < share.end; channel += 8) {
    const auto row =
        RowSources::of(params, share.expert, own_weight_row(params.epilogue, channel), own_strip);
#pragma unroll 1
    for (int first = 0; first < k_tiles; first += kConsumerWarps) {
      const int own = first + producer * kStripsPerProducer;
      strips.load(producer, k_tiles - own, row.after(params, own), own + own_strip,
                  [&](int i, uint32_t to, uint64_t* full) {
                    ptx::cp_async_bulk_tensor(to, map, (own + i) * strips.kRowBytes, channel, 0,
                                              shared ? 0 : share.expert, full, policy);
                  });
      if (--left <= params.pdl_trigger) ptx::griddepcontrol_launch_dependents();
    }
  }
  ptx::cp_async_wait_all();
}

// By all the consumers, for a token whose groups share one scale.
__device__ __forceinline__ gpu::FixedScale measure_token(const DecodeParams& params, Control& shared,
                                                         int token, int warp) {
  uint32_t largest = 0;
#pragma unroll 2
  for (int column = threadIdx.x * gpu::kLaneValues; column < params.k;
       column += kConsumerThreads * gpu::kLaneValues) {
    gpu::TokenLane lane;
    lane.load(params.inputs, token, column);
    largest = max(largest, lane.largest_magnitude());
  }
  shared.largest_magnitudes[warp] = __reduce_max_sync(kWholeWarp, largest);
  sync_consumers();
  return gpu::row_scale(
      params.inputs, __reduce_max_sync(kWholeWarp, shared.largest_magnitudes[lane_index() % kConsumerWarps]));
}

// Each CTA quantises or copies its own token into `vectors`, one for each K tile.
template <class Config>
__device__ __forceinline__ void quantize_token(const DecodeParams& params, Control& shared,
                                               const Share& share, int warp, uint8_t* vectors) {
  const int token = params.top_k.quotient(share.pair);
  const float factor =
      params.inputs.weight_on_input ? gpu::router_weight(params.inputs, params.top_k, share.pair) : 1.0F;
  const int k_tiles = params.k_tiles.value;
  const gpu::FixedScale fixed = !Config::kWeightOnly && params.inputs.row_scales
                                    ? measure_token(params, shared, token, warp)
                                    : gpu::FixedScale(params.inputs.token_scale.of(share.expert));
  for (int first = 0; first < k_tiles; first += 2 * kVectorsAtOnce) {
    gpu::TokenLane lanes[2];
    const int vector = first + static_cast<int>(threadIdx.x) / gpu::kGroupLanes;
    const int column = first * kTileK + static_cast<int>(threadIdx.x) * gpu::kLaneValues;
#pragma unroll
    for (int i = 0; i < 2; ++i) lanes[i].load(params.inputs, token, column + i * kVectorsAtOnce * kTileK);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = vector + i * kVectorsAtOnce;
      const float scale =
          store_token<Config>(vectors, own, own < k_tiles, lanes[i], params.inputs, fixed, factor);
      if (own < k_tiles && threadIdx.x % gpu::kGroupLanes == 0) shared.token_scales[own] = scale;
    }
  }
  ptx::fence_proxy_async();
  sync_consumers();
}

// The warps share out K. After eight runs of channels, each adds up the sums of one and activates them. A
// first round with no channels brings that code into the cache while the first weights are on their way.
template <class Config>
__device__ __forceinline__ void consume(const DecodeParams& params, Control& shared, const Share& share,
                                        Strips<Config> strips, int warp, const uint8_t* vectors) {
  constexpr int kRoundChannels = 8 * kConsumerWarps;
  const gpu::Epilogue& epilogue = params.epilogue;
  const int k_tiles = params.k_tiles.value;
#pragma unroll 1
  for (int round = share.begin - kRoundChannels; round < share.end; round += kRoundChannels) {
    const int own_channel = round + 8 * warp,
              runs = round < share.begin ? 0 : min(share.end - round, kRoundChannels) / 8;
    gpu::StoredBias bias;
    if (epilogue.bias != nullptr && warp < runs)
      bias.load(epilogue, share.expert, own_weight_row(epilogue, own_channel));
    sync_consumers();  // the last round's sums have been read
#pragma unroll 1
    for (int run = 0; run < runs; ++run) {
      float2 gate_up{};
#pragma unroll 1
      for (int first = 0; first < k_tiles; first += kConsumerWarps) {
        const float2 result =
            strips.multiply(vectors + first * strips.kVectorBytes, warp, shared.token_scales[first + warp]);
        if (first + warp < k_tiles) gate_up = {gate_up.x + result.x, gate_up.y + result.y};
      }
      if (strips.has_results(warp)) shared.warp_sums[run][warp][lane_index() / 4] = gate_up;
    }
    sync_consumers();
    float gate = 0.0F, up = 0.0F;
    for (const auto& sums : shared.warp_sums[warp]) {
      gate += sums[lane_index() % 8].x;
      up += sums[lane_index() % 8].y;
    }
    if (epilogue.bias != nullptr) {
      gate += bias.value(epilogue);
      up += __shfl_down_sync(kWholeWarp, bias.value(epilogue), 8);
    }
    gpu::with_formula(epilogue.gate,
                      [&](auto formula) NG_INLINE { gate = gpu::gated<formula()>(gate, up, epilogue.gate); });
    if (warp < runs && lane_index() < 8)
      params.hidden[share.pair * epilogue.channels + own_channel + lane_index()] = gate;
  }
}

template <class Config>
__global__ void __maxnreg__(kUpRegisters) kernel(const __grid_constant__ DecodeParams params) {
  ptx::setmaxnreg_inc<kUpRegisters>();  // changes nothing, but makes the compiler reserve them all
  uint8_t* memory = shared_memory_in_register();
  auto& shared = *reinterpret_cast<Control*>(memory);
  const int k_tiles = params.k_tiles.value;
  uint8_t* vectors = memory + kStripControlBytes;
  Strips<Config> strips(shared.ring, params,
                        vectors + round_up(k_tiles, kConsumerWarps) * Strips<Config>::kVectorBytes);
  const int warp = gpu::warp_index();
  init(shared.ring, warp);
  if (threadIdx.x == kConsumerThreads) ptx::prefetch_tensormap(&params.map);
  __syncthreads();
  if (warp >= kConsumerWarps) {
    const Share share = find_share(params);
    if (warp == kCtaWarps - 1) publish(shared, share);
    if (share.begin != share.end) produce(params, share, strips, warp - kConsumerWarps);
    return;
  }
  if (warp == 0) prefetch_shared_expert(params);
  ptx::griddepcontrol_wait();
  // A row scale takes two rounds of loads, which are slow once they queue behind the weights'.
  Share share = params.quantizes_early ? Share{} : receive(shared);
  if (params.quantizes_early || share.begin != share.end)
    quantize_token<Config>(params, shared, share, warp, vectors);
  if (params.quantizes_early) share = receive(shared);
  if (share.begin != share.end) consume(params, shared, share, strips, warp, vectors);
}

}  // namespace ng::sm90::pair_up
