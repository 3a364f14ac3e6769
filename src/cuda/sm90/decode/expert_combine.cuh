// The end of sm90-experts' down kernel: its CTAs share out the sum over top-k. That must wait for every CTA's
// tiles, but a CTA may wait without limit only for those that have started. So while some have not, those
// that have finished leave after a short wait, the earliest first. The CTAs that stay do the whole sum.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/cta.cuh"
#include "cuda/sm90/decode/params.hpp"

namespace ng::sm90::by_expert {

// The value of params.progress: three counts of CTAs.
struct Progress {
  static constexpr int kFinish = 1, kStart = 1 << 10, kLeave = 1 << 20;
  int word;

  __device__ __forceinline__ int finished() const { return word % kStart; }
  __device__ __forceinline__ int started() const { return word % kLeave / kStart; }
  // Those that leave are the first to have finished. The count is settled once all have started.
  __device__ __forceinline__ int leavers() const { return word / kLeave; }
};

// Of the `count` CTAs that stay, `index` finished before this one. It is negative if this one leaves.
struct Share {
  int index, count;
};

// By the consumers, after the dependency wait.
__device__ __forceinline__ void count_start(const DecodeParams& params) {
  if (threadIdx.x == 0) atomicAdd(params.progress, Progress::kStart);
}

// By one thread. CTAs without tiles finish microseconds before the last start, even on a free GPU. If none of
// them waited, one CTA might have to do the whole sum.
__device__ __forceinline__ Share count_finish(const DecodeParams& params) {
  constexpr int kLeaversPerPoll = 4;  // a poll is a round trip to L2
  Progress seen{ptx::atom_release_add(params.progress, Progress::kFinish) + Progress::kFinish};
  const int place = seen.finished() - 1;
#pragma unroll 1
  for (int polls = (place - seen.leavers()) / kLeaversPerPoll;
       seen.started() < params.ctas.value && seen.leavers() <= place; --polls) {
    if (polls > 0) {
      seen.word = ptx::ld_acquire(params.progress);
    } else {
      // This also dismisses every CTA that finished earlier.
      const int wanted = seen.word + (place + 1 - seen.leavers()) * Progress::kLeave;
      const int found = atomicCAS(params.progress, seen.word, wanted);
      seen.word = found == seen.word ? wanted : found;
    }
  }
  return {place - seen.leavers(), params.ctas.value - seen.leavers()};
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

// By the consumers, once they have stored their tiles. `share` is in shared memory.
__device__ __forceinline__ void combine(const DecodeParams& params, Share& share, int warp) {
  sync_consumers();
  if (threadIdx.x == 0) share = count_finish(params);
  sync_consumers();
  const int pieces = params.tokens * params.n_tiles.value, first = share.index * kConsumerWarps;
  if (first < 0 || first >= pieces) return;

    // A CTA that will have to wait first takes a dry turn, which brings the code into the cache.
#pragma unroll 1
  for (bool real = share.index >= share.count * 7 / 8;; real = true) {
    if (real) {
      while (threadIdx.x == 0 && Progress{ptx::ld_acquire(params.progress)}.finished() < params.ctas.value) {
      }
      sync_consumers();
    }
#pragma unroll 1
    for (int piece = first + warp; piece < pieces; piece += share.count * kConsumerWarps) {
      combine_piece(params, piece, real);
      if (!real) break;
    }
    if (real) return;
  }
}

}  // namespace ng::sm90::by_expert
