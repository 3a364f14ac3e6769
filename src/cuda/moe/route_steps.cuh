// What both route kernels do to a token, which is why they give the same bits. Values are ranked as integer
// keys, in which NaN and excluded experts each have a place.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/moe/route_params.cuh"
#include "cuda/parts/warp.cuh"

namespace ng::gpu::route {

constexpr uint32_t kSignBit = 0x80000000U;
static_assert(kMaxTopK <= kLanes && kMaxExperts <= kLanes * kLanes);

// These rank below the key of every number, minus infinity included.
constexpr uint32_t kNoKey = 0;
constexpr uint32_t kExcluded = 1;
constexpr uint32_t kNanKey = 2;

extern __shared__ __align__(16) uint8_t memory[];

__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.0F));  // -0 ties with +0
  return isnan(value) ? kNanKey : bits ^ (static_cast<int>(bits) >> 31 | kSignBit);
}

// kNanKey comes back as a NaN.
__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float((key & kSignBit) != 0 ? key ^ kSignBit : ~key);
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// Never minus infinity or NaN.
__device__ __forceinline__ float warp_max(float value) {
  return value_of(__reduce_max_sync(kWholeWarp, key_of(fmaxf(value, -FLT_MAX))));
}

__device__ __forceinline__ float sigmoid(float value) { return 1.0F / (1.0F + expf(-value)); }

// Unless that needs a softmax's total.
template <Scoring kScoring>
__device__ __forceinline__ float score_of(float logit) {
  if (kScoring == Scoring::kSigmoid) return sigmoid(logit);
  if (kScoring == Scoring::kSqrtSoftplus) return sqrtf(logit > kLinearSoftplus ? logit : log1pf(expf(logit)));
  return logit;
}

template <Scoring kScoring>
__device__ __forceinline__ uint32_t key_of_expert(const RouteParams& params, float logit, float score,
                                                  float bias) {
  const bool by_logit = kScoring == Scoring::kLogit || (kScoring == Scoring::kSoftmax && params.ranks_logits);
  return key_of(by_logit ? logit : __fadd_rn(score, bias));
}

// ---- Each of these is by a whole warp

// The largest of some logits, and the sum of their exponentials relative to that.
struct alignas(8) Total {
  float largest = -FLT_MAX, sum = 0.0F;

  __device__ __forceinline__ static Total of_logits(float logit, bool exists) {
    const float largest = warp_max(exists ? logit : -INFINITY);
    return {largest, warp_sum(exists ? expf(logit - largest) : 0.0F)};
  }
  __device__ __forceinline__ static Total of_parts(Total part) {
    const float largest = warp_max(part.largest);
    return {largest, warp_sum(__fmul_rn(part.sum, expf(part.largest - largest)))};
  }

  __device__ __forceinline__ float share_of(float logit) const { return expf(logit - largest) / sum; }
};

__device__ __forceinline__ uint32_t key_of_group(const RouteParams& params, const uint32_t* keys, int group) {
  const int size = params.group_size.value;
  uint32_t own_best = kNoKey, own_second = kNoKey;
#pragma unroll 1
  for (int index = own_lane(); index < size; index += kLanes) {
    const uint32_t other = keys[group * size + index];
    own_second = max(own_second, min(own_best, other));
    own_best = max(own_best, other);
  }
  const uint32_t best = __reduce_max_sync(kWholeWarp, own_best);
  const uint32_t lower = __reduce_max_sync(kWholeWarp, own_best == best ? own_second : own_best);
  const uint32_t second = __popc(__ballot_sync(kWholeWarp, own_best == best)) > 1 ? best : lower;
  return params.by_group_best ? best : key_of(value_of(best) + value_of(second));
}

__device__ __forceinline__ bool is_strong(const RouteParams& params, const uint32_t* group_keys, int own) {
  // The first of equal groups is the best. No group's key is 0.
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < params.groups; ++group)
    better += group_keys[group] > group_keys[own] - (group < own);
  return better < params.top_groups;
}

// Lane i has the ith best expert.
struct Choice {
  int expert;
  bool has_nan;  // among all the token's keys
};

// Where a token's choices go. This is made while its logits are on their way.
class Results {
 public:
  __device__ __forceinline__ Results(const RouteParams& params, int64_t token)
      : gate_logit_(params.gate_logits, token, 0, true, params.gate_parts, params.gate_part_bytes),
        weight_(reinterpret_cast<float*>(params.weights.at(token, own_lane()))),
        id_(reinterpret_cast<int32_t*>(params.ids.at(token, own_lane()))),
        layer_weight_(params.layer_weights + token * (params.top_k + 1) + own_lane()),
        layer_id_(params.layer_ids + token * (params.top_k + 1) + own_lane()) {
    ptx::ld_global_if<1>(params.padding.present(), padding_, params.padding.at(0, token));
    asm volatile(""
                 : "+l"(weight_), "+l"(id_), "+l"(layer_weight_), "+l"(layer_id_));  // now, not at the stores
  }

  template <Scoring kScoring>
  __device__ __forceinline__ void store(const RouteParams& params, Choice choice, int local_id,
                                        float score) const {
    const bool is_slot = own_lane() < params.top_k, in_block = params.layer_ids != nullptr;
    float weight = score;
    if constexpr (kScoring == Scoring::kLogit)
      weight = expf(score - __shfl_sync(kWholeWarp, choice.has_nan ? NAN : score, 0));
    if (kScoring == Scoring::kLogit || params.renormalize)
      weight /= warp_sum(is_slot ? weight : 0.0F) + 1e-20F;
    weight *= params.scale;
    if (is_slot && params.weights.present()) *weight_ = weight;
    if (is_slot && params.ids.present()) *id_ = padding_ != 0 ? -1 : choice.expert;
    if (is_slot && in_block) {
      *layer_weight_ = weight;
      *layer_id_ = padding_ != 0 ? -1 : local_id;
    }
    if (own_lane() == 0 && in_block) {
      layer_weight_[params.top_k] = params.gate_logits.present() ? sigmoid(gate_logit_.value()) : 1.0F;
      layer_id_[params.top_k] = padding_ != 0 ? -1 : params.shared_id;
    }
  }

 private:
  Stored<kMaxLogitParts> gate_logit_;
  float* weight_;
  int32_t* id_;
  float* layer_weight_;
  int32_t* layer_id_;
  uint32_t padding_ = 0;
};

}  // namespace ng::gpu::route
