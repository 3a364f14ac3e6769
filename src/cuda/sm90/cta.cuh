// What every Hopper kernel's CTA has: two consumer warpgroups, then a producer warpgroup, and shared memory
// aligned for the swizzle.
#pragma once

#include "cuda/formats/traits.cuh"
#include "cuda/parts/ring.cuh"
#include "plan/sm90_kernels.hpp"
#include "plan/sm90_layout.hpp"

// For large lambdas: a call anywhere in a kernel makes the compiler serialise its wgmma.
#define NG_INLINE __attribute__((always_inline))

namespace ng::sm90 {

using gpu::Cursor;
using gpu::lane_index;
using gpu::uniform;

inline constexpr int kConsumerThreads = kConsumerWarps * 32;

// A row of kKernels, as a kernel's template argument.
template <WeightFormat kWeights, MmaType kType, Family kOwnFamily, int kM, int kN, unsigned kFeatures>
struct Config : gpu::Sizes<kWeights> {
  using Traits = gpu::Traits<kWeights>;
  using Down = Config<kWeights, KernelKind{kWeights, kType}.of_down().mma, kOwnFamily, kM, kN,
                      kFeatures>;  // of a layer
  static constexpr MmaType kMma = kType;
  static constexpr Family kFamily = kOwnFamily;
  static constexpr bool kWeightOnly = kType != MmaType::kE4m3, kFoldsScales = folds_scales({kWeights, kType});
  static constexpr bool kInFragmentOrder = takes_fragment_order({kWeights, kType}, kOwnFamily);
  static constexpr int kPanels = kWeightOnly ? 2 : 1;
  static constexpr int kMostRows = kM, kTileN = kN;
  static constexpr bool has(Feature feature) { return (kFeatures & feature) != 0; }
};

extern __shared__ __align__(kSwizzleBytes) uint8_t shared_memory[];

// Offsets are from its start.
template <class Value>
__device__ __forceinline__ Value& shared_at(int offset) {
  return *reinterpret_cast<Value*>(shared_memory + offset);
}

__device__ __forceinline__ uint32_t address_of(int offset) {
  return ptx::shared_address(shared_memory) + offset;
}

// For loops: the compiler would otherwise reread a slow special register in each turn.
__device__ __forceinline__ uint8_t* shared_memory_in_register() {
  return static_cast<uint8_t*>(
      __cvta_shared_to_generic(static_cast<uint32_t>(uniform(ptx::shared_address(shared_memory)))));
}

__device__ __forceinline__ void sync_consumers() { ptx::bar_sync(1, kConsumerThreads); }

__device__ __forceinline__ void sync_warpgroup(int group) {
  group == 0 ? ptx::bar_sync(3, kConsumerThreads / 2) : ptx::bar_sync(4, kConsumerThreads / 2);
}

}  // namespace ng::sm90
