// A thread's place in its CTA and its warp.
#pragma once

namespace ng::gpu {

inline constexpr int kLanes = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

// Volatile, so that what is worked out from it is not hoisted into registers that a main loop needs.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ int lane_index() { return static_cast<int>(thread_index() % 32); }

// The same where registers are to spare.
__device__ __forceinline__ int own_lane() { return static_cast<int>(threadIdx.x % kLanes); }

// Tells the compiler that every lane has the same value, so that it can use uniform registers and branches.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(thread_index() / 32)); }

// Combines the values of lane 0 to the thread's own, in order.
template <class Value, class Combine>
__device__ __forceinline__ Value scan_lanes(Value value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Value earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value = combine(earlier, value);
  }
  return value;
}

template <class Value>
__device__ __forceinline__ Value sum_up_to_own_lane(Value value) {
  return scan_lanes(value, [](Value a, Value b) { return a + b; });
}

}  // namespace ng::gpu
