// Integer helpers and format constants for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define NG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NG_HOST_DEVICE inline
#endif

namespace ng {

inline constexpr int kScaleBlock = 128;  // elements along an axis that share a block or group scale
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kMinScale = 0x1p-126F;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;

template <class T, class U>
NG_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
NG_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

}  // namespace ng
