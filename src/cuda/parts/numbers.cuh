// Number formats on the device, and the one definition of the quantiser's arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "cuda/parts/gemm.hpp"

namespace ng::gpu {

// Unlike fmaxf and fminf, these keep a NaN.
__device__ __forceinline__ float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float scale_for(float amax) {
  return max_nan(__fdiv_rn(amax, kE4m3Max), kMinScale);
}

// The floor keeps a static scale of zero from turning zeros into NaN. A static scale may be negative.
__device__ __forceinline__ float inverse_of(float scale) {
  return copysignf(__frcp_rn(max_nan(fabsf(scale), kMinScale)), scale);
}

// Two values, to nearest even and saturating, the first in the low byte.
__device__ __forceinline__ uint32_t pack_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint32_t pack_e4m3(const float* four, float inverse) {
  return pack_e4m3(four[0] * inverse, four[1] * inverse) | pack_e4m3(four[2] * inverse, four[3] * inverse)
                                                               << 16;
}

// The low two bytes.
__device__ __forceinline__ float2 unpack_e4m3(uint32_t pair) {
  return __half22float2(
      __half2(__nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(pair), __NV_E4M3)));
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// `dtype` is NG_BFLOAT16 or NG_FLOAT16.
__device__ __forceinline__ float2 unpack_pair(uint32_t pair, ng_format dtype) {
  return dtype == NG_FLOAT16 ? __half22float2(reinterpret_cast<const __half2&>(pair)) : unpack_bf16(pair);
}

__device__ __forceinline__ uint32_t pack_pair(float low, float high, ng_format dtype) {
  const __half2 pair = __floats2half2_rn(low, high);
  return dtype == NG_FLOAT16 ? reinterpret_cast<const uint32_t&>(pair) : pack_bf16(low, high);
}

// scale x sums + added, where `added` and the result are four values of a 16-bit dtype.
__device__ __forceinline__ uint2 finish_outputs(float4 sums, float scale, uint2 added, ng_format dtype) {
  const float2 low = unpack_pair(added.x, dtype), high = unpack_pair(added.y, dtype);
  return {pack_pair(fmaf(sums.x, scale, low.x), fmaf(sums.y, scale, low.y), dtype),
          pack_pair(fmaf(sums.z, scale, high.x), fmaf(sums.w, scale, high.y), dtype)};
}

// One element of an fp32, bf16 or fp16 array.
__device__ __forceinline__ float load_float(const void* data, ng_format dtype, int64_t offset) {
  if (dtype == NG_FLOAT32) return static_cast<const float*>(data)[offset];
  return unpack_pair(static_cast<const uint16_t*>(data)[offset], dtype).x;
}

__device__ __forceinline__ float load_float(const View& view, int64_t offset) {
  return load_float(view.data, view.dtype, offset);
}

// Byte 0 is a subnormal, and the last step turns byte 255 from infinity into NaN.
__device__ __forceinline__ float decode_e8m0(uint32_t byte) {
  const float value = __uint_as_float(max(byte << 23, 1U << 22));
  return fmaf(value, 0.0F, value);
}

// A scale of any dtype, in global or shared memory.
__device__ __forceinline__ float load_scale(const uint8_t* address, ng_format dtype) {
  return dtype == NG_E8M0 ? decode_e8m0(*address) : load_float(address, dtype, 0);
}

// The same for group scales in shared memory, without a branch, which would cost a main loop more than the
// load.
template <WeightFormat kFormat>
__device__ __forceinline__ float load_shared_scale(const uint8_t* address, ng_format dtype) {
  if constexpr (info_of(kFormat).scale_dtypes.has(NG_E8M0)) return decode_e8m0(*address);
  float value = 0.0F;  // or ptxas takes it to be live from the kernel's start
  asm volatile(
      "{\n.reg .pred wide, half;\n.reg .b16 low, high;\n"
      "setp.eq.b32 wide, %2, %3;\nsetp.eq.b32 half, %2, %4;\n"
      "@wide ld.shared.b32 %0, [%1];\n@!wide ld.shared.u16 %0, [%1];\n"
      "mov.b32 {low, high}, %0;\n@!wide shl.b32 %0, %0, 16;\n@half cvt.f32.f16 %0, low;\n}"
      : "+r"(reinterpret_cast<uint32_t&>(value))
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(address))), "r"(static_cast<int>(dtype)),
        "n"(static_cast<int>(NG_FLOAT32)), "n"(static_cast<int>(NG_FLOAT16))
      : "memory");
  return value;
}

// A bias as it is stored. Nothing waits for the load until the value is asked for.
class StoredBias {
 public:
  __device__ __forceinline__ void load(const Epilogue& epilogue, int group, int n) {
    const int64_t offset = group * epilogue.bias_group_stride + n * epilogue.bias_stride;
    const bool wide = epilogue.bias_dtype == NG_FLOAT32;
    asm volatile(
        "{\n.reg .pred wide;\nsetp.ne.b32 wide, %2, 0;\n@wide ld.global.b32 %0, [%1];\n@!wide ld.global.u16 "
        "%0, [%1];\n}"
        : "+r"(bits_)
        : "l"(static_cast<const uint8_t*>(epilogue.bias) + offset * (wide ? 4 : 2)),
          "r"(static_cast<int>(wide)));
  }

  __device__ __forceinline__ float value(const Epilogue& epilogue) const {
    return epilogue.bias_dtype == NG_FLOAT32 ? __uint_as_float(bits_)
                                             : unpack_pair(bits_, epilogue.bias_dtype).x;
  }

 private:
  uint32_t bits_ = 0;
};

__device__ __forceinline__ float load_bias(const Epilogue& epilogue, int group, int n) {
  if (epilogue.bias == nullptr) return 0.0F;
  return load_float(epilogue.bias, epilogue.bias_dtype,
                    group * epilogue.bias_group_stride + n * epilogue.bias_stride);
}

// Neighbours in an fp32, bf16 or fp16 array, aligned to their size or to 16 bytes.
template <int kCount>
__device__ __forceinline__ void store_floats(void* out, int64_t offset, const float (&values)[kCount],
                                             ng_format dtype) {
  static_assert(kCount == 1 || kCount == 4 || kCount == 8);
  float* wide = static_cast<float*>(out) + offset;
  uint16_t* narrow = static_cast<uint16_t*>(out) + offset;
  if constexpr (kCount == 1) {
    if (dtype == NG_FLOAT32) {
      *wide = values[0];
    } else {
      *narrow = static_cast<uint16_t>(pack_pair(values[0], 0.0F, dtype));
    }
  } else if (dtype == NG_FLOAT32) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      __stwb(reinterpret_cast<float4*>(wide + i), {values[i], values[i + 1], values[i + 2], values[i + 3]});
  } else {
    const auto pair = [&](int first) { return pack_pair(values[first], values[first + 1], dtype); };
    if constexpr (kCount == 4) {
      *reinterpret_cast<uint2*>(narrow) = {pair(0), pair(2)};
    } else {
      *reinterpret_cast<uint4*>(narrow) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

// One element of an int32 or int64 view.
__device__ __forceinline__ int64_t load_integer(const View& view, int64_t offset) {
  if (view.dtype == NG_INT32) return static_cast<const int32_t*>(view.data)[offset];
  return static_cast<const int64_t*>(view.data)[offset];
}

}  // namespace ng::gpu
