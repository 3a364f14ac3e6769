// A CTA routes one token. In decode this is all latency, so each expert is scored by a thread of its own, and
// one more warp gets ready to choose meanwhile.
#pragma once

#include "cuda/moe/route_top_k.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu::route::by_cta {

inline constexpr int kMostThreads = 1024;

enum Barrier { kScorers = 1, kScored, kChosen };

struct Shared {
  Total softmax_parts[kLanes];  // each warp's
  uint32_t keys[kMaxExperts], group_keys[kMaxExperts];
  float scores[kMaxExperts];
  int local_ids[kMaxExperts];
  TopKRoom room;
};

constexpr int shared_bytes(int padded) { return offsetof(Shared, room) + TopKRoom::bytes(padded); }

__device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(memory); }

// ---- The scorers

__device__ __forceinline__ int scorers() { return static_cast<int>(blockDim.x) - kLanes; }
__device__ __forceinline__ int warps() { return scorers() / kLanes; }
__device__ __forceinline__ void sync_scorers() { ptx::bar_sync(kScorers, scorers()); }

template <Scoring kScoring>
__device__ __forceinline__ float score_expert(float logit, bool exists, int warp) {
  if constexpr (kScoring != Scoring::kSoftmax) return score_of<kScoring>(logit);
  shared().softmax_parts[warp] = Total::of_logits(logit, exists);
  sync_scorers();
  return Total::of_parts(own_lane() < warps() ? shared().softmax_parts[own_lane()] : Total{}).share_of(logit);
}

__device__ __forceinline__ void exclude_weak_groups(const RouteParams& params, bool exists, int warp) {
  sync_scorers();
#pragma unroll 1
  for (int group = warp; group < params.groups; group += warps())
    shared().group_keys[group] = key_of_group(params, shared().keys, group);
  sync_scorers();
  if (exists && !is_strong(params, shared().group_keys, params.group_size.quotient(threadIdx.x)))
    shared().keys[threadIdx.x] = kExcluded;
}

template <Scoring kScoring>
__device__ __forceinline__ void score_tokens(const RouteParams& params, int warp) {
  const int expert = static_cast<int>(threadIdx.x);
  const bool exists = expert < params.experts;
  for (const Table* table : {&params.logit_bias, &params.bias, &params.expert_map}) {
    if (exists && table->present()) ptx::prefetch_l2(table->at(0, expert));
  }
#pragma unroll 1
  for (int64_t token = blockIdx.x;; ptx::barrier_sync(kChosen, blockDim.x)) {
    ptx::griddepcontrol_wait();
    const Stored<kMaxLogitParts> stored(params.logits, token, expert, exists, params.parts,
                                        params.part_bytes);
    const Stored logit_bias(params.logit_bias, 0, expert, exists),
        bias(params.bias, 0, expert, exists && kScoring != Scoring::kLogit);
    const LocalId local_id(params, expert, exists);

    const float logit = stored.value() + logit_bias.value();
    const float score = score_expert<kScoring>(logit, exists, warp);
    shared().keys[expert] = exists ? key_of_expert<kScoring>(params, logit, score, bias.value()) : kNoKey;
    shared().scores[expert] = score;
    shared().local_ids[expert] = local_id.value(params);
    if (kScoring != Scoring::kLogit && params.groups > 1) exclude_weak_groups(params, exists, warp);
    ptx::barrier_sync(kScored, blockDim.x);
    if ((token += gridDim.x) >= params.tokens) return;
  }
}

// ---- The chooser

template <Scoring kScoring>
__device__ __forceinline__ void choose_for_tokens(const RouteParams& params) {
#pragma unroll 1
  for (int64_t token = blockIdx.x;; ptx::barrier_sync(kChosen, blockDim.x)) {
    ptx::griddepcontrol_wait();
    const Results results(params, token);
    ptx::barrier_sync(kScored, blockDim.x);
    const Choice own = choose_experts(shared().keys, scorers(), params.top_k, shared().room);
    results.store<kScoring>(params, own, shared().local_ids[own.expert], shared().scores[own.expert]);
    if ((token += gridDim.x) >= params.tokens) return;
  }
}

template <Scoring kScoring>
__global__ void __launch_bounds__(kMostThreads) kernel(const __grid_constant__ RouteParams params) {
  ptx::griddepcontrol_launch_dependents();
  const int warp = warp_index();
  warp < warps() ? score_tokens<kScoring>(params, warp) : choose_for_tokens<kScoring>(params);
}

}  // namespace ng::gpu::route::by_cta
