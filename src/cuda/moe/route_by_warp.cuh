// A warp routes one token. That takes longer than a CTA would, but far fewer instructions, which is what
// counts in a large batch. Lane i has experts i, i + 32 and so on.
#pragma once

#include "cuda/moe/route_steps.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu::route::by_warp {

inline constexpr int kWarps = 4;

// A warp's part of shared memory. `padded` is the experts, up to a whole number of warps.
struct Token {
  int experts, padded;
  float* scores;  // at first the logits
  uint32_t *keys, *group_keys;
};

constexpr int shared_bytes(int padded) { return kWarps * 3 * padded * 4; }

// Adds a row of `view` to the scores, or starts them with it. Past the last expert it is 0.
template <bool kFirst>
__device__ __forceinline__ void add_row(const Token& token, const View& view, int64_t start) {
  constexpr int kInFlight = 8;
  const auto add = [&](const auto* own, auto value_of) {
    own += start + own_lane() * view.col_stride;
#pragma unroll 1
    for (int first = own_lane(); first < token.padded; first += kInFlight * kLanes) {
      uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, own += kLanes * view.col_stride)
        bits[i] = first + i * kLanes < token.experts ? *own : 0;
#pragma unroll
      for (int i = 0; i < kInFlight && first + i * kLanes < token.padded; ++i) {
        float& score = token.scores[first + i * kLanes];
        score = kFirst ? value_of(bits[i]) : score + value_of(bits[i]);
      }
    }
  };
  if (view.dtype == NG_FLOAT32)
    return add(static_cast<const uint32_t*>(view.data), [](uint32_t bits) { return __uint_as_float(bits); });
  add(static_cast<const uint16_t*>(view.data),
      [&](uint32_t bits) { return unpack_pair(bits, view.dtype).x; });
}

__device__ __forceinline__ void load_logits(const RouteParams& params, const Token& token, int64_t row) {
  add_row<true>(token, params.logits, params.logits.offset(0, row, 0));
#pragma unroll 1
  for (int part = 1; part < params.logits.groups; ++part)
    add_row<false>(token, params.logits, params.logits.offset(part, row, 0));
  if (params.logit_bias.present()) add_row<false>(token, params.logit_bias, 0);
}

// Returns whether any key is that of a NaN.
__device__ __forceinline__ bool score_experts(const RouteParams& params, const Token& token) {
  const int experts = token.experts;
  Total total;
  if (needs_total(params)) {
#pragma unroll 1
    for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
      const Total part = Total::of_logits(token.scores[expert], expert < experts);
      if (expert / kLanes == own_lane()) total = part;
    }
    total = Total::of_parts(total);
  }
  bool has_nan = false;
  if (params.ranks_logits() && skips_total(params)) {
#pragma unroll 4
    for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
      token.keys[expert] = expert < experts ? key_of(token.scores[expert]) : kNoKey;
      has_nan |= token.keys[expert] == kNanKey;
    }
    __syncwarp();
    return __any_sync(kWholeWarp, has_nan);
  }
#pragma unroll 2
  for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
    const Stored<1> bias(params.bias, 0, expert, expert < experts);
    const float logit = token.scores[expert];
    const float score = token.scores[expert] =
        needs_total(params) ? total.share_of(logit) : score_of(params, logit);
    const uint32_t key =
        expert < experts ? key_of(params.ranks_logits() ? logit : __fadd_rn(score, bias.value())) : kNoKey;
    token.keys[expert] = key;
    has_nan |= key == kNanKey;
  }
  __syncwarp();
  return __any_sync(kWholeWarp, has_nan);
}

__device__ __forceinline__ void exclude_weak_groups(const RouteParams& params, const Token& token) {
#pragma unroll 1
  for (int group = 0; group < params.groups; ++group)
    token.group_keys[group] = key_of_group(params, token.keys, group);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < params.groups; first += kLanes) {
    const int group = first + own_lane();
    const unsigned weak =
        __ballot_sync(kWholeWarp, group < params.groups && !is_strong(params, token.group_keys, group));
#pragma unroll 1
    for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
      const auto bit = static_cast<unsigned>(params.group_size.quotient(expert) - first);
      if (bit < kLanes && (weak >> bit & 1) != 0) token.keys[expert] = kExcluded;
    }
  }
}

// Returns the ith best expert in lane i. Each lane keeps its own best, and all of them look for the next of
// the lane that gave one up.
__device__ __forceinline__ int choose_experts(const RouteParams& params, const Token& token) {
  const int lane = own_lane();
  uint32_t own_key = kNoKey;
  int own = 0, chosen = 0;
#pragma unroll 4
  for (int expert = lane; expert < token.padded; expert += kLanes) {
    own = token.keys[expert] > own_key ? expert : own;
    own_key = max(own_key, token.keys[expert]);
  }
  __syncwarp();
#pragma unroll 1
  for (int slot = 0; slot < params.top_k; ++slot) {
    const int best =
        __reduce_min_sync(kWholeWarp, own_key == __reduce_max_sync(kWholeWarp, own_key) ? own : kMaxExperts);
    if (slot == lane) chosen = best;
    const int other = lane * kLanes + best % kLanes;
    if (other == best) token.keys[best] = kNoKey;
    const uint32_t key = other < token.padded ? token.keys[other] : kNoKey,
                   next_key = __reduce_max_sync(kWholeWarp, key);
    const int next = __reduce_min_sync(kWholeWarp, key == next_key ? other : kMaxExperts);
    if (best % kLanes == lane) {
      own = next;
      own_key = next_key;
    }
  }
  return chosen;
}

__global__ void __launch_bounds__(kWarps* kLanes, 5) kernel(const __grid_constant__ RouteParams params) {
  const int warp = warp_index(), padded = round_up(static_cast<int>(params.logits.cols), kLanes);
  uint32_t* words = reinterpret_cast<uint32_t*>(memory) + warp * 3 * padded;
  const Token token{static_cast<int>(params.logits.cols), padded, reinterpret_cast<float*>(words),
                    words + padded, words + 2 * padded};
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

#pragma unroll 1
  for (int64_t row = blockIdx.x * kWarps + warp; row < params.logits.rows; row += gridDim.x * kWarps) {
    const Stored<kMaxLogitParts> gate_logit(params.layers.gate_logits, row, 0, true);
    load_logits(params, token, row);
    const bool has_nan = score_experts(params, token);
    if (params.groups > 1) exclude_weak_groups(params, token);
    const int expert = choose_experts(params, token);
    store_choices(params, row, {kNoKey, expert, local_id(params.layers, expert, true), token.scores[expert]},
                  has_nan, gate_logit.value(), params.layers.padding_of(row) != 0);
    __syncwarp();
  }
}

}  // namespace ng::gpu::route::by_warp
