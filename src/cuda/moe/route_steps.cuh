// What both route kernels do to a token, which is why they give the same bits. Values are ranked as integer
// keys, in which NaN and excluded experts each have a place.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/routing.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"

namespace ng::gpu::route {

constexpr uint32_t kSignBit = 0x80000000U;
static_assert(kMaxTopK <= kLanes && kMaxExperts <= kLanes * kLanes);

// These rank below the key of every number, minus infinity included.
constexpr uint32_t kNoKey = 0;
constexpr uint32_t kExcluded = 1;
constexpr uint32_t kNanKey = 2;

struct RouteParams : RouteProblem {
  Divisor group_size;
  int segment_shift;  // log2 of the experts in one
};

struct alignas(16) Candidate {
  uint32_t key;
  int expert, local;  // the second among a block's own, or -1
  float score;
};

extern __shared__ __align__(16) uint8_t memory[];

__device__ __forceinline__ uint32_t key_of(float value) {
  if (isnan(value)) return kNanKey;
  if (value == 0.0F) return kSignBit;  // -0 ties with +0
  const uint32_t bits = __float_as_uint(value);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

// kNanKey comes back as a NaN.
__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float((key & kSignBit) != 0 ? key ^ kSignBit : ~key);
}

// The first of equal keys is the best.
__device__ __forceinline__ bool beats(uint32_t key, int place, uint32_t other_key, int other_place) {
  return key > other_key || (key == other_key && place < other_place);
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

// An element as it is stored in its parts, or 0. Nothing waits for it until its value is asked for.
template <int kParts>
class Stored {
 public:
  __device__ __forceinline__ Stored(const View& view, int64_t row, int col, bool wanted)
      : dtype_(view.dtype) {
    const int64_t offset = row * view.row_stride + col * view.col_stride;
    if (!wanted || !view.present()) return;
    if (dtype_ != NG_FLOAT32) {
      bits_[0] = static_cast<const uint16_t*>(view.data)[offset];
      return;
    }
#pragma unroll
    for (int part = 0; part < kParts && part < view.groups; ++part)
      bits_[part] = static_cast<const uint32_t*>(view.data)[offset + part * view.group_stride];
  }

  __device__ __forceinline__ float value() const {
    float sum = dtype_ == NG_FLOAT32 ? __uint_as_float(bits_[0]) : unpack_pair(bits_[0], dtype_).x;
#pragma unroll
    for (int part = 1; part < kParts; ++part) sum += __uint_as_float(bits_[part]);
    return sum;
  }

 private:
  ng_format dtype_;
  uint32_t bits_[kParts] = {};
};

// Where a softmax is renormalised its total cancels, and the scores are still logits.
__device__ __forceinline__ bool skips_total(const RouteParams& params) {
  return params.ranks_logits() && params.renormalize;
}

__device__ __forceinline__ bool needs_total(const RouteParams& params) {
  return params.scoring == NG_SOFTMAX && !skips_total(params);
}

// Unless that needs a softmax's total.
__device__ __forceinline__ float score_of(const RouteParams& params, float logit) {
  if (params.scoring == NG_SIGMOID) return sigmoid(logit);
  if (params.scoring == NG_SQRT_SOFTPLUS) return sqrtf(logit > kLinearSoftplus ? logit : log1pf(expf(logit)));
  return logit;
}

// A block's own number for an expert, or -1.
__device__ __forceinline__ int local_id(const LayerRouting& layers, int expert, bool exists) {
  const View& map = layers.expert_map;
  const int64_t local = exists && map.present() ? load_integer(map, expert * map.col_stride) : expert;
  return local >= 0 && local < layers.experts ? static_cast<int>(local) : -1;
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
  const bool by_best = size == 1 || params.group_scoring == NG_GROUP_MAX;
  return by_best ? best : key_of(value_of(best) + value_of(second));
}

__device__ __forceinline__ bool is_strong(const RouteParams& params, const uint32_t* group_keys, int own) {
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < params.groups; ++group)
    better += beats(group_keys[group], group, group_keys[own], own);
  return better < params.top_groups;
}

// Lane i has the ith best.
__device__ __forceinline__ void store_choices(const RouteParams& params, int64_t token, const Candidate& own,
                                              bool has_nan, float gate_logit, bool is_padding) {
  const int slot = own_lane();
  const float best = __shfl_sync(kWholeWarp, own.score, 0);
  float weight = !skips_total(params) ? own.score : has_nan ? NAN : expf(own.score - best);
  if (params.renormalize) weight /= warp_sum(slot < params.top_k ? weight : 0.0F) + 1e-20F;
  weight *= params.scale;
  const LayerRouting& layers = params.layers;
  const float shared_weight = layers.gate_logits.present() ? sigmoid(gate_logit) : 1.0F;
  if (slot >= params.top_k) return;
  if (layers.ids != nullptr) {
    const int64_t first = token * (params.top_k + 1);
    layers.ids[first + slot] = is_padding ? -1 : own.local;
    layers.weights[first + slot] = weight;
    if (slot == 0) {
      layers.ids[first + params.top_k] = is_padding ? -1 : layers.shared_id;
      layers.weights[first + params.top_k] = shared_weight;
    }
  }
  if (params.weights.present())
    static_cast<float*>(params.weights.data)[params.weights.offset(0, token, slot)] = weight;
  if (params.ids.present())
    static_cast<int32_t*>(params.ids.data)[params.ids.offset(0, token, slot)] = is_padding ? -1 : own.expert;
}

}  // namespace ng::gpu::route
