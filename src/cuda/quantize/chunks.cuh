// A chunk is what one load of the quantiser brings in: kWidth neighbours in a row. A thread keeps kHeld
// chunks in registers. A chunk that was never loaded holds zeros, which leave an amax alone.
#pragma once

#include "cuda/parts/numbers.cuh"

namespace ng::gpu {

// 16 aligned bytes of bf16 or fp16.
struct HalfChunk {
  static constexpr int kWidth = 8;
  static constexpr int kHeld = 4;
  uint4 pairs{};

  __device__ void load(const View& x, int64_t offset) {
    pairs = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + offset);
  }

  __device__ void unpack(ng_format format, float (&values)[kWidth]) const {
    const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int word = 0; word < kWidth / 2; ++word) {
      const float2 pair = unpack_pair(words[word], format);
      values[2 * word] = pair.x;
      values[2 * word + 1] = pair.y;
    }
  }

  __device__ static void store(uint8_t* out, const float (&values)[kWidth], float inverse) {
    *reinterpret_cast<uint2*>(out) = make_uint2(pack_e4m3(values, inverse), pack_e4m3(values + 4, inverse));
  }
};

// 16 aligned bytes of fp32.
struct FloatChunk {
  static constexpr int kWidth = 4;
  static constexpr int kHeld = 4;
  float4 quad{};

  __device__ void load(const View& x, int64_t offset) {
    quad = *reinterpret_cast<const float4*>(static_cast<const float*>(x.data) + offset);
  }

  __device__ void unpack(ng_format /*format*/, float (&values)[kWidth]) const {
    values[0] = quad.x;
    values[1] = quad.y;
    values[2] = quad.z;
    values[3] = quad.w;
  }

  __device__ static void store(uint8_t* out, const float (&values)[kWidth], float inverse) {
    *reinterpret_cast<uint32_t*>(out) = pack_e4m3(values, inverse);
  }
};

// One element of any format, at any address.
struct ScalarChunk {
  static constexpr int kWidth = 1;
  static constexpr int kHeld = 8;
  float value = 0.0F;

  __device__ void load(const View& x, int64_t offset) { value = load_float(x, offset); }

  __device__ void unpack(ng_format /*format*/, float (&values)[kWidth]) const { values[0] = value; }

  __device__ static void store(uint8_t* out, const float (&values)[kWidth], float inverse) {
    const float padded[] = {values[0], 0.0F, 0.0F, 0.0F};
    *out = static_cast<uint8_t>(pack_e4m3(padded, inverse));
  }
};

}  // namespace ng::gpu
