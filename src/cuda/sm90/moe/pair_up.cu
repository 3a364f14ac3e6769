// Decode, gate and up. The blocks are dealt out to the pairs, and each takes a run of its pair's channels,
// eight at a time.
#include "cuda/moe/inputs.cuh"
#include "cuda/parts/activation.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/pair_kernels.hpp"
#include "cuda/sm90/moe/strips.cuh"

namespace ng::sm90 {
namespace {

using gpu::kWholeWarp;
using gpu::lane_index;
using gpu::PairParams;

constexpr int kPairsPerLane = kMaxDecodePairs / 32;

struct UpControl {
  StripBarriers ring;
  uint32_t largest_magnitudes[kMathWarps];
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
  const int strips = params.gating.channels / 8;
  share.begin = 8 * gpu::uniform(small_quotient(strips * part, pair_blocks));
  share.end = 8 * gpu::uniform(small_quotient(strips * (part + 1), pair_blocks));
  int users = 0;
  for (const int expert : experts) users += expert == share.expert ? 1 : 0;
  share.shares_expert = __reduce_add_sync(kWholeWarp, users) > 1;
  return share;
}

template <ng_format kFormat>
__device__ __forceinline__ void load_up(const PairParams& params, const UpShare& share,
                                        Strips<kFormat> strips, int loader) {
  const int k_blocks = ceil_div(params.hidden_size, kScaleBlock);
  const auto policy = share.shares_expert ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  const gpu::ScaleTable& scales = params.gate_up_scales;
  const int own_row = lane_index() % 8 + lane_index() / 8 % 2 * params.gating.channels;
  const int own_strip = lane_index() / kStripRows;
  int left = (share.end - share.begin) / 8 * ceil_div(k_blocks, kMathWarps);
  for (int channel = share.begin; channel < share.end; channel += 8) {
    const float* row_scales = scales.at(share.expert, channel + own_row, own_strip);
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += kMathWarps) {
      const int own = first + loader * kStripsPerLoader;
      strips.load(loader, k_blocks - own, row_scales + own * scales.k_stride,
                  [&](int i, uint32_t to, uint64_t* full) {
                    ptx::cp_async_bulk_tensor(to, &params.gate_up_map, (own + i) * strips.kRowBytes, channel,
                                              0, share.expert, full, policy);
                  });
      // Never before the dependency wait: the down kernel reads the routing on the strength of that.
      if (--left <= params.handover) ptx::griddepcontrol_launch_dependents();
    }
  }
  ptx::cp_async_wait_all();
}

// By all the math warps, for a token whose groups share one scale.
__device__ __forceinline__ gpu::FixedScale measure_token(const PairParams& params, UpControl& shared,
                                                         int token, int warp) {
  uint32_t largest = 0;
#pragma unroll 2
  for (int column = threadIdx.x * gpu::kLaneValues; column < params.hidden_size;
       column += kMathThreads * gpu::kLaneValues) {
    gpu::TokenLane lane;
    lane.load(params.inputs, token, column);
    largest = max(largest, lane.largest_magnitude());
  }
  shared.largest_magnitudes[warp] = __reduce_max_sync(kWholeWarp, largest);
  sync_math_threads();
  return gpu::row_scale(params.inputs,
                        __reduce_max_sync(kWholeWarp, shared.largest_magnitudes[lane_index() % kMathWarps]));
}

template <ng_format kFormat>
__global__ void __maxnreg__(kUpRegisters) pair_up_kernel(const __grid_constant__ PairParams params) {
  ptx::setmaxnreg_inc<kUpRegisters>();  // changes nothing, but makes the compiler reserve them all
  auto& shared = *reinterpret_cast<UpControl*>(shared_memory);
  const int k_blocks = ceil_div(params.hidden_size, kScaleBlock);
  uint8_t* vectors = shared_memory + kStripControlBytes;
  Strips<kFormat> strips(shared.ring, vectors + round_up(k_blocks, kMathWarps) * kScaleBlock, params.stages);
  const int warp = gpu::warp_index();
  init(shared.ring, warp);
  if (threadIdx.x == kMathThreads) ptx::prefetch_tensormap(&params.gate_up_map);
  __syncthreads();
  const UpShare share = find_up_share(params);
  if (share.begin == share.end) return;
  if (warp >= kMathWarps) return load_up(params, share, strips, warp - kMathWarps);

  const int token = params.top_k.token_of(share.pair);
  const gpu::FixedScale fixed = params.inputs.row_scales ? measure_token(params, shared, token, warp)
                                                         : gpu::FixedScale(params.inputs.token_scale);
  for (int first = 0; first < k_blocks; first += 2 * kVectorsAtOnce) {
    gpu::TokenLane lanes[2];
    const int vector = first + static_cast<int>(threadIdx.x) / gpu::kGroupLanes;
    const int column = first * kScaleBlock + static_cast<int>(threadIdx.x) * gpu::kLaneValues;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      lanes[i].load(params.inputs, token, column + i * kVectorsAtOnce * kScaleBlock);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const gpu::QuantizedLane quantized = lanes[i].quantize(params.inputs, fixed);
      if (vector + i * kVectorsAtOnce >= k_blocks) continue;
      store_vector(vectors, vector + i * kVectorsAtOnce, quantized.bytes);
      if (threadIdx.x % gpu::kGroupLanes == 0)
        shared.token_scales[vector + i * kVectorsAtOnce] = quantized.scale;
    }
  }
  ptx::fence_proxy_async();
  sync_math_threads();

  for (int channel = share.begin; channel < share.end; channel += 8) {
    float2 gate_up{};
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += kMathWarps) {
      const float2 product =
          strips.multiply(vectors + first * kScaleBlock, warp, shared.token_scales[first + warp]);
      if (first + warp < k_blocks) gate_up = {gate_up.x + product.x, gate_up.y + product.y};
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
    gpu::with_activation(params.gating.activation, [&](auto activation) {
      gate = gpu::gated<activation()>(gate, up, params.gating.limit);
    });
    if (lane_index() < 8) params.hidden[share.pair * params.gating.channels + channel + lane_index()] = gate;
  }
}

}  // namespace

void load_pair_up_kernels(int max_shared_bytes) {
  gpu::load_kernel(pair_up_kernel<NG_E4M3>, max_shared_bytes);
  gpu::load_kernel(pair_up_kernel<NG_INT4>, max_shared_bytes);
}

void launch_pair_up(const PairParams& params, ng_format weights, const gpu::Placement& placement) {
  const int bytes = pair_up_shared_bytes(weights, params.hidden_size, params.stages);
  gpu::launch(weights == NG_INT4 ? pair_up_kernel<NG_INT4> : pair_up_kernel<NG_E4M3>,
              placement.grid(placement.sms, kBlockThreads, bytes), placement.stream, params);
}

}  // namespace ng::sm90
