// From an amax to a scale, and from a chunk's values to memory. Offsets count elements.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/quantize/chunks.cuh"

namespace ng::gpu {

inline constexpr float kLargestInt4 = 7.0F;

// Magnitudes order as their bits do, with NaN above infinity. Every thread of the CTA must call this.
__device__ __forceinline__ float amax_over_cta(float amax) {
  __shared__ uint32_t of_warp[kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  const uint32_t own = __reduce_max_sync(kWholeWarp, __float_as_uint(amax));
  if (lane == 0) of_warp[threadIdx.x / kLanes] = own;
  __syncthreads();
  const uint32_t other = lane < blockDim.x / kLanes ? of_warp[lane] : 0;
  __syncthreads();  // the next call overwrites them
  return __uint_as_float(__reduce_max_sync(kWholeWarp, other));
}

template <ng_format kDtype = NG_E4M3>
__device__ __forceinline__ float dynamic_scale(const ScaleRule& rule, float amax) {
  amax = min_nan(max_nan(amax, rule.amax_floor), rule.amax_limit);
  const float scale = kDtype == NG_INT4 ? max_nan(__fdiv_rn(amax, kLargestInt4), kMinScale) : scale_for(amax);
  constexpr uint32_t kMantissa = 0x007FFFFFU;  // any bit set here carries into the exponent
  const float rounded = __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
  return rule.pow2 && !isnan(scale) ? rounded : scale;
}

__device__ __forceinline__ void store_e4m3(void* out, int64_t offset, const Floats<kVectorWidth>& chunk,
                                           float inverse) {
  *reinterpret_cast<uint2*>(static_cast<uint8_t*>(out) + offset) =
      make_uint2(pack_e4m3(chunk.values, inverse), pack_e4m3(chunk.values + 4, inverse));
}

__device__ __forceinline__ void store_e4m3(void* out, int64_t offset, const Floats<1>& chunk, float inverse) {
  static_cast<uint8_t*>(out)[offset] = static_cast<uint8_t>(pack_e4m3(chunk.values[0] * inverse, 0.0F));
}

// A NaN becomes zero; it stays visible in a dynamic scale.
__device__ __forceinline__ void store_int4(void* out, int64_t offset, const Floats<kVectorWidth>& chunk,
                                           float inverse) {
  uint32_t nibbles = 0;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) {
    const int value = max(-8, min(__float2int_rn(chunk.values[i] * inverse), 7));
    nibbles |= (static_cast<uint32_t>(value) & 0xFU) << (4 * i);
  }
  static_cast<uint32_t*>(out)[static_cast<uint64_t>(offset) / kVectorWidth] = nibbles;
}

}  // namespace ng::gpu
