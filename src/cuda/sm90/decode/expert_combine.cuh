// The end of sm90-experts' down kernel: its CTAs share out the sum over top-k. That must wait for every CTA's
// tiles, but a CTA may wait only for those that have started. So one that finishes before all have started
// leaves its share to the last that does.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/cta.cuh"
#include "cuda/sm90/decode/params.hpp"

namespace ng::sm90::by_expert {

// The value of params.progress, which counts down CTAs.
struct Progress {
  static constexpr int kStart = 1 << 16, kFinish = 1;
  int word = 0;

  __device__ __forceinline__ int started() const { return word / kStart; }
  __device__ __forceinline__ int finished() const { return word % kStart; }
};

// What a CTA found when it counted itself.
struct Arrivals {
  Progress at_start, at_finish;
};

// By the consumers, after the dependency wait. Only the first thread gets the answer.
__device__ __forceinline__ Progress count_start(const DecodeParams& params) {
  return {threadIdx.x == 0 ? atomicAdd(params.progress, Progress::kStart) : 0};
}

// A warp sums 128 columns of a token's expert outputs, in slot order. No load waits for the routing, so those
// of pairs without an expert fetch garbage. Unless `real`, it reads only the routing.
__device__ __forceinline__ void combine_piece(const DecodeParams& params, int piece, bool real) {
  constexpr int kInFlight = 12;
  const gpu::Inputs& inputs = params.inputs;
  const int lane = lane_index(), top_k = params.top_k.value;
  const int token = params.n_tiles.quotient(piece), pair = token * top_k + min(lane, top_k - 1);
  const int column = (piece - token * params.n_tiles.value) * kHalfN + 4 * lane;
  const bool inside = real && column < params.n;
  const uint16_t* from = params.expert_outputs + token * top_k * params.n + column;
  uint2 outputs[kInFlight] = {}, added{};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (inside && first + i < top_k)
        outputs[i] = *reinterpret_cast<const uint2*>(from + (first + i) * params.n);
    }
  };
  load(0);
  if (inside && params.add != nullptr)
    added = *reinterpret_cast<const uint2*>(params.add + token * params.add_stride + column);
  const int64_t id = gpu::load_integer(inputs.ids, gpu::pair_offset(params.top_k, inputs.ids, pair));
  const float own_weight = inputs.weight_on_input ? 1.0F : gpu::router_weight(inputs, params.top_k, pair);
  unsigned live = __ballot_sync(gpu::kWholeWarp, lane < top_k && gpu::expert_of(inputs, id) >= 0);

  float4 sums{};
#pragma unroll 1
  for (int first = 0; live != 0; first += kInFlight, live >>= kInFlight) {
    if (first > 0) load(first);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(gpu::kWholeWarp, own_weight, first + i);
      const float2 low = gpu::unpack_bf16(outputs[i].x), high = gpu::unpack_bf16(outputs[i].y);
      if ((live >> i & 1) != 0)
        sums = {fmaf(low.x, weight, sums.x), fmaf(low.y, weight, sums.y), fmaf(high.x, weight, sums.z),
                fmaf(high.y, weight, sums.w)};
    }
  }
  if (inside)
    *reinterpret_cast<uint2*>(params.out + token * params.out_stride + column) =
        gpu::finish_outputs(sums, params.routed_scale, added, params.out_dtype);
}

// By the consumers, once they have stored their tiles. `arrivals` is in shared memory.
__device__ __forceinline__ void combine(const DecodeParams& params, Progress at_start, Arrivals& arrivals,
                                        int warp) {
  const int ctas = params.ctas.value, pieces = params.tokens * params.n_tiles.value;
  sync_consumers();
  if (threadIdx.x == 0) arrivals = {at_start, {ptx::atom_release_add(params.progress, Progress::kFinish)}};
  sync_consumers();
  if (arrivals.at_finish.started() < ctas) return;

  // A small batch has work only for the first shares. Those go to CTAs that finish early, but after the first
  // quarter, which are the likeliest to have left.
  const auto share_of = [&](int place) { return place + (place < ctas / 4 ? ctas : 0) - ctas / 4; };
  const int own_share = share_of(arrivals.at_finish.finished());
  // The last CTA to start also takes the shares of those that had left by then.
  const int orphans = arrivals.at_start.started() == ctas - 1 ? arrivals.at_start.finished() : 0;
  if (orphans == 0 && own_share * kConsumerWarps >= pieces) return;
  // A CTA that will have to wait first takes a dry turn, -1, which brings the code into the cache.
  const bool will_wait = arrivals.at_finish.finished() < ctas * 7 / 8;
#pragma unroll 1
  for (int turn = will_wait ? -1 : 0; turn <= orphans; ++turn) {
    if (turn == 0) {
      while (threadIdx.x == 0 && Progress{ptx::ld_acquire(params.progress)}.finished() < ctas) {
      }
      sync_consumers();
    }
    const int share = turn <= 0 ? own_share : share_of(turn - 1);
#pragma unroll 1
    for (int piece = share * kConsumerWarps + warp; piece < pieces; piece += ctas * kConsumerWarps) {
      combine_piece(params, piece, turn >= 0);
      if (turn < 0) break;
    }
  }
}

}  // namespace ng::sm90::by_expert
