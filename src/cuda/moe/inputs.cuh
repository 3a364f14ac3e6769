// Reading a call's own inputs: its routing and its tokens.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/parts/group_quantizer.cuh"

namespace ng::gpu {

// Of a pair's element in the ids or the router's weights.
__device__ __forceinline__ int64_t pair_offset(const Divisor& top_k, const View& view, int pair) {
  const int token = top_k.quotient(pair);
  return token * view.row_stride + (pair - token * top_k.value) * view.col_stride;
}

// The local expert that an id names, or -1.
__device__ __forceinline__ int expert_of(const Inputs& inputs, int64_t id) {
  const View& map = inputs.expert_map;
  if (map.present()) id = id >= 0 && id < map.cols ? load_integer(map, id * map.col_stride) : -1;
  return id >= 0 && id < inputs.experts ? static_cast<int>(id) : -1;
}

__device__ __forceinline__ float router_weight(const Inputs& inputs, const Divisor& top_k, int pair) {
  return load_float(inputs.weights, pair_offset(top_k, inputs.weights, pair));
}

// Eight 16-bit values times the router's weight. In fp16 they could overflow, so they become bf16.
__device__ __forceinline__ uint4 weighted(uint4 eight, ng_format dtype, float weight) {
  const auto times = [&](uint32_t pair) {
    const float2 two = unpack_pair(pair, dtype);
    return pack_bf16(two.x * weight, two.y * weight);
  };
  return {times(eight.x), times(eight.y), times(eight.z), times(eight.w)};
}

// One lane's sixteen values of a token, as stored. Loading is a step apart, so that loads can overlap.
struct TokenLane {
  uint4 raw[2] = {};
  float given_scale = 0.0F;

  // Past the row's end it stays zero, but for the scale of a group that has begun.
  __device__ __forceinline__ void load(const Inputs& inputs, int token, int column) {
    const View& x = inputs.x;
    if (column >= x.cols) return;
    const int64_t offset = token * x.row_stride + column;
    if (x.dtype != NG_E4M3) {
      const auto* source = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + offset);
      raw[0] = __ldcs(source);
      raw[1] = __ldcs(source + 1);
      return;
    }
    raw[0] = __ldcs(reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(x.data) + offset));
    const auto block_of = [](int index, int64_t block) {
      return static_cast<unsigned>(index) / static_cast<unsigned>(block);
    };
    given_scale =
        x.scales.floats()[block_of(inputs.first_token + token, x.scales.block_rows) * x.scales.row_stride +
                          block_of(column, x.scales.block_cols) * x.scales.col_stride];
  }

  // The whole warp must call this together. The group's first lane has its scale. `factor` multiplies the
  // token.
  __device__ __forceinline__ QuantizedLane quantize(const Inputs& inputs, FixedScale fixed,
                                                    float factor) const {
    if (inputs.x.dtype == NG_E4M3) return {raw[0], given_scale * factor};
    float values[kLaneValues];
    const auto unpack = [&](ng_format dtype) {
#pragma unroll
      for (int word = 0; word < kLaneValues / 2; ++word) {
        const float2 pair = unpack_pair(reinterpret_cast<const uint32_t*>(raw)[word], dtype);
        values[2 * word] = pair.x;
        values[2 * word + 1] = pair.y;
      }
    };
    inputs.x.dtype == NG_FLOAT16 ? unpack(NG_FLOAT16) : unpack(NG_BFLOAT16);
    if (inputs.weight_on_input && inputs.token_scale.present()) {
#pragma unroll
      for (float& value : values) value *= factor;
      factor = 1.0F;
    }
    const QuantizedLane quantized = quantize_group(values, fixed);
    return {quantized.bytes, quantized.scale * factor};
  }

  // Of 16-bit values. Magnitudes order as their bits do, with NaN above infinity.
  __device__ __forceinline__ uint32_t largest_magnitude() const {
    uint32_t largest = 0;
#pragma unroll
    for (int word = 0; word < kLaneValues / 2; ++word)
      largest = __vmaxu2(largest, reinterpret_cast<const uint32_t*>(raw)[word] & 0x7FFF7FFFU);
    return max(largest >> 16, largest & 0xFFFFU);
  }
};

__device__ __forceinline__ FixedScale row_scale(const Inputs& inputs, uint32_t largest_magnitude) {
  const float scale = scale_for(unpack_pair(largest_magnitude, inputs.x.dtype).x);
  return FixedScale(&scale);
}

}  // namespace ng::gpu
