// From an amax to a scale, and from a chunk's values to memory. Offsets count elements.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/quantize/chunks.cuh"

namespace ng::gpu {

inline constexpr float kLargestInt4 = 7.0F;
inline constexpr float kLargestE2m1 = 6.0F;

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

__device__ __forceinline__ float bounded(const ScaleRule& rule, float amax) {
  return min_nan(max_nan(amax, rule.amax_floor), rule.amax_limit);
}

template <ng_format kDtype = NG_E4M3>
__device__ __forceinline__ float dynamic_scale(const ScaleRule& rule, float amax) {
  amax = bounded(rule, amax);
  const float scale = kDtype == NG_INT4 ? max_nan(__fdiv_rn(amax, kLargestInt4), kMinScale) : scale_for(amax);
  constexpr uint32_t kMantissa = 0x007FFFFFU;  // any bit set here carries into the exponent
  const float rounded = __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
  return rule.pow2 && !isnan(scale) ? rounded : scale;
}

// As e8m0: the least power of two with amax <= 6 s, or NaN unless amax is finite.
__device__ __forceinline__ uint8_t mxfp4_scale(const ScaleRule& rule, float amax) {
  const uint32_t bits = __float_as_uint(bounded(rule, amax)) & 0x7FFFFFFFU;
  // 6 is 1.5 x 2^2, and a mantissa above 1.5 carries into the exponent.
  return static_cast<uint8_t>(bits >= 0x7F800000U ? 0xFFU : max((bits + 0x3FFFFFU) >> 23, 2U) - 2);
}

// Of such a scale, which is never 2^127.
__device__ __forceinline__ float inverse_of_e8m0(uint32_t byte) {
  return __uint_as_float(byte == 0xFFU ? 0x7FFFFFFFU : (254 - byte) << 23);
}

__device__ __forceinline__ void store_e4m3(void* out, int64_t offset, const Floats<kVectorWidth>& chunk,
                                           float inverse) {
  *reinterpret_cast<uint2*>(static_cast<uint8_t*>(out) + offset) =
      make_uint2(pack_e4m3(chunk.values, inverse), pack_e4m3(chunk.values + 4, inverse));
}

__device__ __forceinline__ void store_e4m3(void* out, int64_t offset, const Floats<1>& chunk, float inverse) {
  static_cast<uint8_t*>(out)[offset] = static_cast<uint8_t>(pack_e4m3(chunk.values[0] * inverse, 0.0F));
}

// To nearest even, saturating. A NaN becomes zero; it stays visible in a dynamic scale.
template <ng_format kDtype>
__device__ __forceinline__ uint32_t nibble_of(float value) {
  if constexpr (kDtype == NG_INT4) {
    return static_cast<uint32_t>(max(-8, min(__float2int_rn(value), 7))) & 0xFU;
  } else {
    // Adding a power of two whose last place is e2m1's does the rounding. Below 1 that place stays 1/2.
    const float magnitude = fminf(fabsf(value), kLargestE2m1);
    const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, 127U);
    const uint32_t rounder = (exponent + 22) << 23;
    const uint32_t steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(rounder))) - rounder;
    return isnan(value) ? 0 : (2 * (exponent - 127) + steps) | (__float_as_uint(value) >> 31 << 3);
  }
}

template <ng_format kDtype>
__device__ __forceinline__ void store_nibbles(void* out, int64_t offset, const Floats<kVectorWidth>& chunk,
                                              float inverse) {
  uint32_t nibbles = 0;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) nibbles |= nibble_of<kDtype>(chunk.values[i] * inverse) << (4 * i);
  static_cast<uint32_t*>(out)[static_cast<uint64_t>(offset) / kVectorWidth] = nibbles;
}

}  // namespace ng::gpu
