// A chunk is the quantiser's unit of work: kWidth neighbours in a row. A thread keeps kHeld chunks in
// registers, enough that its index arithmetic costs less than its memory traffic. A chunk that was never
// loaded holds zeros, which leave an amax alone.
#pragma once

#include "cuda/parts/numbers.cuh"

namespace ng::gpu {

// Two aligned 16-byte vectors of bf16 or fp16.
struct HalfChunk {
  static constexpr int kWidth = 16;
  static constexpr int kHeld = 4;
  uint32_t pairs[kWidth / 2]{};

  __device__ void load(const View& x, int64_t offset) {
    const auto* vectors = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + offset);
    const uint4 low = vectors[0];
    const uint4 high = vectors[1];
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // Magnitudes order as their bits do, with NaN above infinity, so only the largest pair is converted.
  __device__ float amax(ng_format format) const {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFFU);
    const float2 halves = unpack_pair(largest, format);
    return max_nan(halves.x, halves.y);
  }

  __device__ void store(uint8_t* out, ng_format format, float inverse) const {
    const auto pack = [&](int first) {
      const float2 low = unpack_pair(pairs[first], format);
      const float2 high = unpack_pair(pairs[first + 1], format);
      const float values[] = {low.x, low.y, high.x, high.y};
      return pack_e4m3(values, inverse);
    };
    *reinterpret_cast<uint4*>(out) = make_uint4(pack(0), pack(2), pack(4), pack(6));
  }
};

// Two aligned 16-byte vectors of fp32.
struct FloatChunk {
  static constexpr int kWidth = 8;
  static constexpr int kHeld = 4;
  float values[kWidth]{};

  __device__ void load(const View& x, int64_t offset) {
    const auto* vectors = reinterpret_cast<const float4*>(static_cast<const float*>(x.data) + offset);
    const float4 low = vectors[0];
    const float4 high = vectors[1];
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ float amax(ng_format /*format*/) const {
    float largest = 0.0F;
#pragma unroll
    for (const float value : values) largest = max_nan(largest, fabsf(value));
    return largest;
  }

  __device__ void store(uint8_t* out, ng_format /*format*/, float inverse) const {
    *reinterpret_cast<uint2*>(out) = make_uint2(pack_e4m3(values, inverse), pack_e4m3(values + 4, inverse));
  }
};

// One element of any format, at any address.
struct ScalarChunk {
  static constexpr int kWidth = 1;
  static constexpr int kHeld = 8;
  float value = 0.0F;

  __device__ void load(const View& x, int64_t offset) { value = load_float(x, offset); }

  __device__ float amax(ng_format /*format*/) const { return fabsf(value); }

  __device__ void store(uint8_t* out, ng_format /*format*/, float inverse) const {
    const float padded[] = {value, 0.0F, 0.0F, 0.0F};
    *out = static_cast<uint8_t>(pack_e4m3(padded, inverse));
  }
};

}  // namespace ng::gpu
