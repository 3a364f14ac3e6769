// A chunk is kWidth neighbours in a row. A thread loads all the chunks that it holds, so that they are in
// flight together, and then finishes each. A chunk that was never loaded holds zeros, which leave an amax
// alone.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/quantize/job.hpp"

namespace ng::gpu {

template <int kCount>
struct Floats {
  static constexpr int kWidth = kCount;
  float values[kWidth]{};

  __device__ void finish(const Source& /*source*/) {}

  __device__ Floats floats(const Source& /*source*/) const { return *this; }

  __device__ float amax(const Source& /*source*/) const {
    float largest = 0.0F;
#pragma unroll
    for (const float value : values) largest = max_nan(largest, fabsf(value));
    return largest;
  }
};

// An aligned vector of bf16 or fp16.
struct HalfChunk {
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kRegisters = kWidth / 2;
  uint32_t pairs[kRegisters]{};

  __device__ void load(const Source& source, int64_t offset) {
    const uint4 vector = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(source.data) + offset);
    *this = {{vector.x, vector.y, vector.z, vector.w}};
  }

  __device__ void finish(const Source& /*source*/) {}

  __device__ Floats<kWidth> floats(const Source& source) const {
    Floats<kWidth> result;
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const float2 pair = unpack_pair(pairs[i], source.dtype);
      result.values[2 * i] = pair.x;
      result.values[2 * i + 1] = pair.y;
    }
    return result;
  }

  // Magnitudes order as their bits do, with NaN above infinity, so only the largest pair is converted.
  __device__ float amax(const Source& source) const {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFFU);
    const float2 halves = unpack_pair(largest, source.dtype);
    return max_nan(halves.x, halves.y);
  }
};

// Two aligned vectors of fp32.
struct FloatChunk : Floats<kVectorWidth> {
  static constexpr int kRegisters = kWidth;

  __device__ void load(const Source& source, int64_t offset) {
    const auto* vectors = reinterpret_cast<const float4*>(static_cast<const float*>(source.data) + offset);
    const float4 low = vectors[0];
    const float4 high = vectors[1];
    *this = {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
  }
};

// Elements of any dtype, at any address.
template <int kCount>
struct LooseChunk : Floats<kCount> {
  static constexpr int kRegisters = kCount;

  __device__ void load(const Source& source, int64_t offset) {
    const View view{.data = const_cast<void*>(source.data), .dtype = source.dtype};
#pragma unroll
    for (int i = 0; i < kCount; ++i) this->values[i] = load_float(view, offset + i);
  }
};

using ScalarChunk = LooseChunk<1>;

template <class Input>
struct Gated : Floats<Input::kWidth> {
  static constexpr int kRegisters = 2 * Input::kRegisters;
  Input gate, up;

  __device__ void load(const Source& source, int64_t offset) {
    gate.load(source, offset);
    up.load(source, offset + source.up_offset);
  }

  __device__ void finish(const Source& source) {
    const auto gates = gate.floats(source);
    const auto ups = up.floats(source);
    with_activation(source.activation.kind, [&](auto activation) {
#pragma unroll
      for (int i = 0; i < Input::kWidth; ++i) {
        this->values[i] = gated_compactly<decltype(activation)::value>(gates.values[i], ups.values[i],
                                                                       source.activation.limit);
      }
    });
  }
};

}  // namespace ng::gpu
