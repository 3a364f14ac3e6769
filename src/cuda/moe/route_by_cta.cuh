// A CTA routes one token, with a thread for each expert. In decode this is all latency, so every step is
// spread over the threads, and few depend on another: the best of each of 32 segments set a bar, and only the
// experts that reach it are ranked.
#pragma once

#include "cuda/moe/route_steps.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu::route::by_cta {

struct Shared {
  uint32_t segment_keys[kLanes];
  Total softmax_parts[kLanes];  // each warp's
  uint2 bar;                    // a key, and the last segment in which it is enough
  int count;
  Candidate chosen[kMaxTopK];
};

// A Candidate for each thread follows. Until they are known, it holds the experts' keys and then the groups'.
__device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(memory); }

template <class Element>
__device__ __forceinline__ Element* room() {
  return reinterpret_cast<Element*>(memory + sizeof(Shared));
}

__device__ __forceinline__ int warps() { return static_cast<int>(blockDim.x / kLanes); }

// ---- The steps, each by the whole CTA

__device__ __forceinline__ float softmax(float logit, bool exists, int warp) {
  shared().softmax_parts[warp] = Total::of_logits(logit, exists);
  __syncthreads();
  return Total::of_parts(own_lane() < warps() ? shared().softmax_parts[own_lane()] : Total{}).share_of(logit);
}

__device__ __forceinline__ bool is_in_strong_group(const RouteParams& params, uint32_t key, int warp) {
  uint32_t *keys = room<uint32_t>(), *group_keys = keys + blockDim.x;
  keys[threadIdx.x] = key;
  __syncthreads();
#pragma unroll 1
  for (int group = warp; group < params.groups; group += warps())
    group_keys[group] = key_of_group(params, keys, group);
  __syncthreads();
  return is_strong(params, group_keys, min(params.group_size.quotient(threadIdx.x), params.groups - 1));
}

// Afterwards the top_k-th best segment's key is the bar. Returns whether any thread's `flag` is set.
__device__ __forceinline__ bool set_bar(const RouteParams& params, uint32_t key, bool flag, int warp) {
  const int size = 1 << params.segment_shift, lane = own_lane();
#pragma unroll 1
  for (int step = 1; step < size; step *= 2) key = max(key, __shfl_xor_sync(kWholeWarp, key, step));
  if (lane % size == 0) shared().segment_keys[threadIdx.x >> params.segment_shift] = key;
  const bool any = __syncthreads_or(flag) != 0;
  const uint32_t own = shared().segment_keys[lane];
#pragma unroll 2
  for (int segment = warp; segment < kLanes; segment += warps()) {
    const uint32_t other = shared().segment_keys[segment];
    if (__popc(__ballot_sync(kWholeWarp, beats(own, lane, other, segment))) == params.top_k - 1 && lane == 0)
      shared().bar = {other, static_cast<uint32_t>(segment)};
  }
  if (threadIdx.x == 0) shared().count = 0;
  __syncthreads();
  return any;
}

// Afterwards `chosen` holds the best, in order.
__device__ __forceinline__ void rank_candidates(const RouteParams& params, const Candidate& own, int warp) {
  Candidate* candidates = room<Candidate>();
  const uint2 bar = shared().bar;
  if (own.key != kNoKey && !beats(bar.x, bar.y, own.key, threadIdx.x >> params.segment_shift))
    candidates[atomicAdd(&shared().count, 1)] = own;
  __syncthreads();
  const int count = shared().count;
#pragma unroll 1
  for (int index = warp; index < count; index += warps()) {
    const Candidate candidate = candidates[index];
    int better = 0;
#pragma unroll 1
    for (int other = own_lane(); other < count; other += kLanes)
      better += beats(candidates[other].key, candidates[other].expert, candidate.key, candidate.expert);
    const int rank = __reduce_add_sync(kWholeWarp, better);
    if (rank < params.top_k && own_lane() == 0) shared().chosen[rank] = candidate;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxExperts) kernel(const __grid_constant__ RouteParams params) {
  const LayerRouting& layers = params.layers;
  const int expert = static_cast<int>(threadIdx.x), warp = warp_index();
  const bool exists = expert < params.logits.cols;
  if (expert < kLanes && expert << params.segment_shift >= blockDim.x) shared().segment_keys[expert] = kNoKey;
  // The router passes on the call's inputs, so only its logits need this kernel's wait.
  if (!layers.follows_router) ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const Stored<1> bias(params.bias, 0, expert, exists), logit_bias(params.logit_bias, 0, expert, exists);
  const int local = local_id(layers, expert, exists);

  ptx::griddepcontrol_wait();

#pragma unroll 1
  for (int64_t token = blockIdx.x; token < params.logits.rows; token += gridDim.x) {
    const Stored<kMaxLogitParts> logit(params.logits, token, expert, exists);
    const Stored<kMaxLogitParts> gate_logit(layers.gate_logits, token, 0, warp == 0);
    const int8_t padding = layers.padding_of(token);
    const float value = logit.value() + logit_bias.value();

    Candidate own{kNoKey, expert, local,
                  needs_total(params) ? softmax(value, exists, warp) : score_of(params, value)};
    if (exists) own.key = key_of(params.ranks_logits() ? value : __fadd_rn(own.score, bias.value()));
    if (params.groups > 1 && !is_in_strong_group(params, own.key, warp) && exists) own.key = kExcluded;

    const bool has_nan = set_bar(params, own.key, own.key == kNanKey, warp);
    rank_candidates(params, own, warp);
    if (warp == 0)
      store_choices(params, token, shared().chosen[min(own_lane(), params.top_k - 1)], has_nan,
                    gate_logit.value(), padding != 0);
  }
}

constexpr int shared_bytes(int threads) {
  return static_cast<int>(sizeof(Shared) + threads * sizeof(Candidate));
}

}  // namespace ng::gpu::route::by_cta
