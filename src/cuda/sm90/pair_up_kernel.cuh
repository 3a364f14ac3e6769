// A layer in decode, where latency is all that separates it from the roofline. Each (token, expert) pair is a
// GEMV, so there is no sort kernel, no counter and no combine: this kernel and pair_down work out their share
// from the ids and start streaming. A CTA of each fits one SM, and the down weights load while this kernel
// drains.
//
// Gate and up: the CTAs are dealt out to the pairs, and each takes a run of its pair's channels, eight at a
// time. Pairs with the same expert read it at the same time, once from memory.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/parts/activation.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/mainloop/strips.cuh"

namespace ng::sm90::pair_up {

using gpu::kWholeWarp;
using gpu::PairParams;

constexpr int kPairsPerLane = kMaxDecodePairs / 32;

struct Control {
  StripBarriers ring;
  uint32_t largest_magnitudes[kConsumerWarps];
  float token_scales[kMaxDecodeKTiles];
  float2 warp_sums[kConsumerWarps][kConsumerWarps][kStripRows / 2];
};
static_assert(sizeof(Control) <= kStripControlBytes);

struct Share {
  int pair, expert;
  int begin, end;  // channels
  bool shares_expert;
};

// The first load waits for four of these. Exact below 2^20, and beyond that still rising with the dividend.
__device__ __forceinline__ int quick_quotient(int dividend, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
}

// Every warp works this out for itself, which saves a barrier.
__device__ __forceinline__ Share find_share(const PairParams& params) {
  int64_t offsets[kPairsPerLane];
#pragma unroll
  for (int i = 0; i < kPairsPerLane; ++i)
    offsets[i] = gpu::pair_offset(params.top_k, params.inputs.ids, 32 * i + lane_index());
  ptx::griddepcontrol_wait();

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
  const int strips = params.up.epilogue.channels / 8;
  share.begin = 8 * uniform(quick_quotient(strips * part, pair_ctas));
  share.end = 8 * uniform(part + 1 == pair_ctas ? strips : quick_quotient(strips * (part + 1), pair_ctas));
  int users = 0;
  for (const int expert : experts) users += expert == share.expert ? 1 : 0;
  share.shares_expert = __reduce_add_sync(kWholeWarp, users) > 1;
  return share;
}

// Of each sixteen lanes, eight have the gates of the channels from `channel` on, and eight their ups.
__device__ __forceinline__ int own_weight_row(const gpu::Epilogue& epilogue, int channel) {
  return (channel + lane_index() % 8) * epilogue.channel_step + lane_index() / 8 % 2 * epilogue.up_offset;
}

template <class Config>
__device__ __forceinline__ void produce(const PairParams& params, const Share& share, Strips<Config> strips,
                                        int producer) {
  const int k_tiles = ceil_div(params.up.k, kTileK);
  const auto policy =
      share.shares_expert || params.up_straddles ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  const gpu::ScaleTable& scales = params.up.weight_scales;
  const gpu::Epilogue& epilogue = params.up.epilogue;
  const int64_t k_tile_bytes = scales.k_stride * Config::kScalesInKTile << scales.shift;
  const int own_strip = lane_index() / kStripRows;
  const bool shared = share.expert == params.shared_id;
  const CUtensorMap* map = shared ? &params.shared_maps.gate_up : &params.maps.gate_up;
  int left = (share.end - share.begin) / 8 * ceil_div(k_tiles, kConsumerWarps);
  for (int channel = share.begin; channel < share.end; channel += 8) {
    const uint8_t* row_scales =
        scales.address(share.expert, own_weight_row(epilogue, channel), own_strip * Config::kScalesInKTile) +
        (shared ? params.shared_up_scales : 0);
#pragma unroll 1
    for (int first = 0; first < k_tiles; first += kConsumerWarps) {
      const int own = first + producer * kStripsPerProducer;
      strips.load(producer, k_tiles - own, row_scales + own * k_tile_bytes, own + own_strip,
                  [&](int i, uint32_t to, uint64_t* full) {
                    ptx::cp_async_bulk_tensor(to, map, (own + i) * strips.kRowBytes, channel, 0,
                                              shared ? 0 : share.expert, full, policy);
                  });
      // Never before the dependency wait: the down kernel reads the routing on the strength of that.
      if (--left <= params.pdl_trigger) ptx::griddepcontrol_launch_dependents();
    }
  }
  ptx::cp_async_wait_all();
}

// By all the consumers, for a token whose groups share one scale.
__device__ __forceinline__ gpu::FixedScale measure_token(const PairParams& params, Control& shared, int token,
                                                         int warp) {
  uint32_t largest = 0;
#pragma unroll 2
  for (int column = threadIdx.x * gpu::kLaneValues; column < params.up.k;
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

// Each CTA quantises its own token into `vectors`, one for each K tile.
__device__ __forceinline__ void quantize_token(const PairParams& params, Control& shared, const Share& share,
                                               int warp, uint8_t* vectors) {
  const int token = params.top_k.quotient(share.pair);
  const float factor =
      params.inputs.weight_on_input ? gpu::router_weight(params.inputs, params.top_k, share.pair) : 1.0F;
  const int k_tiles = ceil_div(params.up.k, kTileK);
  const gpu::FixedScale fixed = params.inputs.row_scales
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
      const gpu::QuantizedLane quantized = lanes[i].quantize(params.inputs, fixed, factor);
      if (vector + i * kVectorsAtOnce >= k_tiles) continue;
      store_vector(vectors, vector + i * kVectorsAtOnce, quantized.bytes);
      if (threadIdx.x % gpu::kGroupLanes == 0)
        shared.token_scales[vector + i * kVectorsAtOnce] = quantized.scale;
    }
  }
  ptx::fence_proxy_async();
  sync_consumers();
}

// The warps share out K. After eight runs of channels, each adds up the sums of one and activates them. A
// first round with no channels brings that code into the cache while the first weights are on their way.
template <class Config>
__device__ __forceinline__ void consume(const PairParams& params, Control& shared, const Share& share,
                                        Strips<Config> strips, int warp, const uint8_t* vectors) {
  constexpr int kRoundChannels = 8 * kConsumerWarps;
  const gpu::Epilogue& epilogue = params.up.epilogue;
  const int k_tiles = ceil_div(params.up.k, kTileK);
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
            strips.multiply(vectors + first * kTokenBytes, warp, shared.token_scales[first + warp]);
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
__global__ void __maxnreg__(kUpRegisters) kernel(const __grid_constant__ PairParams params) {
  ptx::setmaxnreg_inc<kUpRegisters>();  // changes nothing, but makes the compiler reserve them all
  uint8_t* memory = shared_memory_in_register();
  auto& shared = *reinterpret_cast<Control*>(memory);
  const int k_tiles = ceil_div(params.up.k, kTileK);
  uint8_t* vectors = memory + kStripControlBytes;
  Strips<Config> strips(shared.ring, params.up, vectors + round_up(k_tiles, kConsumerWarps) * kTokenBytes,
                        params.stages);
  const int warp = gpu::warp_index();
  init(shared.ring, warp);
  if (threadIdx.x == kConsumerThreads) ptx::prefetch_tensormap(&params.maps.gate_up);
  __syncthreads();
  const Share share = find_share(params);
  if (share.begin == share.end) return;
  if (warp >= kConsumerWarps) return produce(params, share, strips, warp - kConsumerWarps);
  quantize_token(params, shared, share, warp, vectors);
  consume(params, shared, share, strips, warp, vectors);
}

}  // namespace ng::sm90::pair_up
