// How the decode kernels make their vectors: eight lanes quantise or copy each, into shared memory.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/parts/fragment_order.cuh"
#include "cuda/sm90/cta.cuh"
#include "cuda/sm90/decode/params.hpp"

namespace ng::sm90 {

inline constexpr int kVectorsAtOnce = kConsumerThreads / gpu::kGroupLanes;

// In wgmma's swizzle.
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, uint4 bytes) {
  reinterpret_cast<uint4*>(vectors + vector * kTokenBytes)[(lane_index() ^ vector) % gpu::kGroupLanes] =
      bytes;
}

// The same for sixteen 16-bit values each. Eight vectors have a panel for each half of the K tile.
template <class Config>
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, const uint32_t (&pairs)[8]) {
  const int part = lane_index() % gpu::kGroupLanes;
  const auto chunk = [&](int index) {
    return vectors + (vector / 8 * 2 + index / 8) * kSwizzleBytes + vector % 8 * kTokenBytes +
           (index ^ vector) % 8 * 16;
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t* eight = pairs + i / 4 * 4;
    if constexpr (Config::kInFragmentOrder) {
      reinterpret_cast<uint32_t*>(chunk(part % 2 * 8 + i))[part / 2] =
          gpu::wide_fragment_pair({eight[0], eight[1], eight[2], eight[3]}, i % 4);
    } else if (i % 4 == 0) {
      *reinterpret_cast<uint4*>(chunk(2 * part + i / 4)) = {eight[0], eight[1], eight[2], eight[3]};
    }
  }
}

// The whole warp must call these two together. They return the vector's scale.

template <class Config>
__device__ __forceinline__ float store_token(uint8_t* vectors, int vector, bool live, gpu::TokenLane& lane,
                                             const gpu::Inputs& inputs, gpu::FixedScale fixed, float factor) {
  if constexpr (Config::kWeightOnly) {
#pragma unroll
    for (uint4& eight : lane.raw)
      if (inputs.weight_on_input) eight = gpu::weighted(eight, inputs.x.dtype, factor);
    if (live) store_vector<Config>(vectors, vector, reinterpret_cast<const uint32_t(&)[8]>(lane.raw));
    return 1.0F;
  } else {
    const gpu::QuantizedLane quantized = lane.quantize(inputs, fixed, factor);
    if (live) store_vector(vectors, vector, quantized.bytes);
    return quantized.scale;
  }
}

template <class Config>
__device__ __forceinline__ float store_activations(uint8_t* vectors, int vector, bool live,
                                                   const float (&values)[gpu::kLaneValues],
                                                   const float* static_scale) {
  if constexpr (Config::kWeightOnly) {
    uint32_t pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = gpu::pack_bf16(values[2 * i], values[2 * i + 1]);
    if (live) store_vector<Config>(vectors, vector, pairs);
    return 1.0F;
  } else {
    const gpu::QuantizedLane quantized = gpu::quantize_group(values, gpu::FixedScale(static_scale));
    if (live) store_vector(vectors, vector, quantized.bytes);
    return quantized.scale;
  }
}

// A lane's sixteen hidden activations of one pair. Past I they stay as they are.
__device__ __forceinline__ void load_activations(float (&values)[gpu::kLaneValues],
                                                 const DecodeParams& params, int pair, int k_tile) {
  const int channel = k_tile * kTileK + static_cast<int>(threadIdx.x % gpu::kGroupLanes) * gpu::kLaneValues;
  if (channel >= params.k) return;
  const auto* source = reinterpret_cast<const float4*>(params.hidden + pair * params.k + channel);
#pragma unroll
  for (int i = 0; i < gpu::kLaneValues / 4; ++i) reinterpret_cast<float4*>(values)[i] = __ldca(source + i);
}

}  // namespace ng::sm90
