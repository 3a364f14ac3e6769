// Quantises a 1 x 128 group that eight neighbouring lanes hold, sixteen values each.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"

namespace ng::gpu {

inline constexpr int kGroupLanes = 8;
inline constexpr int kLaneValues = kScaleBlock / kGroupLanes;

struct QuantizedLane {
  uint4 bytes;
  float scale;
};

// Over each run of `lanes` lanes, a power of two. The whole warp must call this.
__device__ __forceinline__ float max_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    if (distance < lanes) value = max_nan(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// A scale that was settled before the group was seen, if there is one.
struct FixedScale {
  bool exists;
  float value;

  __device__ __forceinline__ explicit FixedScale(const float* scale)
      : exists(scale != nullptr), value(exists ? *scale : 0.0F) {}

  __device__ __forceinline__ float or_from(float amax) const { return exists ? value : scale_for(amax); }
};

// The whole warp must call these together.
__device__ __forceinline__ float group_amax(const float (&values)[kLaneValues]) {
  float amax[4] = {};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) amax[i % 4] = max_nan(amax[i % 4], fabsf(values[i]));
  return max_over_lanes(max_nan(max_nan(amax[0], amax[1]), max_nan(amax[2], amax[3])), kGroupLanes);
}

__device__ __forceinline__ QuantizedLane quantize_group(const float (&values)[kLaneValues],
                                                        FixedScale fixed) {
  const float scale = fixed.or_from(group_amax(values));
  const float inverse = inverse_of(scale);
  return {{pack_e4m3(values, inverse), pack_e4m3(values + 4, inverse), pack_e4m3(values + 8, inverse),
           pack_e4m3(values + 12, inverse)},
          scale};
}

}  // namespace ng::gpu
