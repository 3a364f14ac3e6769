// Weights for 16-bit MMAs. Every element of every format is exactly a bf16 and an fp16 number, also less a
// zero point or times an NVFP4 scale, so nothing is rounded; other scales are applied at promotion.
//
//   uint4 read8(const uint8_t* stored, uint32_t word)   eight neighbours along K, from shared memory
//   uint4 reorder(uint4 tokens)                         the same eight of a token, in the order of those
//   uint32_t word_for(uint32_t stored)                  from a group's zero point, or two groups' scales
#pragma once

#include <type_traits>

#include "cuda/formats/traits.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/shuffle.cuh"

namespace ng::gpu {

template <WeightFormat kWeights, MmaType kType>
struct WeightOnly : Sizes<kWeights> {
  static constexpr MmaType kMma = kType;
  static constexpr int kGroupK = 32, kScalesInKTile = kTileK / kGroupK;
  static constexpr bool kHasTwoLevels = info_of(kWeights).global_scale;

  __device__ __forceinline__ static uint32_t word_for(uint32_t stored) {
    if constexpr (kHasTwoLevels) return pair_of(unpack_e4m3(stored));
    const float offset = kInt4Base + 8 + static_cast<int8_t>(stored);
    return pair_of({offset, offset});
  }

  __device__ __forceinline__ uint4 read8(const uint8_t* stored, uint32_t word) const {
    if constexpr (kDecoder == Decoder::kE4m3) {
      const uint2 bytes = *reinterpret_cast<const uint2*>(stored);
      return {from_e4m3(bytes.x), from_e4m3(bytes.x >> 16), from_e4m3(bytes.y), from_e4m3(bytes.y >> 16)};
    } else if constexpr (kDecoder == Decoder::kInt8) {
      const uint2 bytes = *reinterpret_cast<const uint2*>(stored);
      return {from_int8<0>(bytes.x), from_int8<2>(bytes.x), from_int8<0>(bytes.y), from_int8<2>(bytes.y)};
    } else {
      const uint32_t nibbles = *reinterpret_cast<const uint32_t*>(stored);
      // The first two lanes of a quad have the first group of sixteen.
      if constexpr (kHasTwoLevels) word = ptx::prmt(word, 0, (threadIdx.x & 2) == 0 ? 0x1010 : 0x3232);
      return {decode<0>(nibbles, word), decode<4>(nibbles, word), decode<8>(nibbles, word),
              decode<12>(nibbles, word)};
    }
  }

  __device__ __forceinline__ static uint4 reorder(uint4 tokens) {
    if constexpr (info_of(kWeights).bits == 8) return tokens;
    return {ptx::prmt(tokens.x, tokens.z, 0x5410), ptx::prmt(tokens.x, tokens.z, 0x7632),
            ptx::prmt(tokens.y, tokens.w, 0x5410), ptx::prmt(tokens.y, tokens.w, 0x7632)};
  }

 private:
  static constexpr Decoder kDecoder = info_of(kWeights).decoder;
  static constexpr bool kHalf = kType == MmaType::kFloat16;
  using Pair = std::conditional_t<kHalf, __half2, __nv_bfloat162>;

  // The power of two whose mantissa counts halves. A base twice as large would save a shift, but leave bf16
  // no room to add every int8 zero point.
  static constexpr int kInt4Base = kHalf ? 512 : 64;
  static constexpr uint32_t kInt4BaseBits = kHalf ? 0x60006000 : 0x42804280;
  // The power of two whose mantissa counts ones: 1024, or 128.
  static constexpr uint32_t kInt8BaseBits = kHalf ? 0x64006400 : 0x43004300;
  // An e2m1 code in the lowest exponents and the highest bit of the mantissa is its value over this.
  static constexpr uint32_t kE2m1FactorBits = kHalf ? 0x74007400 : 0x7E807E80;
  static constexpr int kE2m1Bit = kHalf ? 9 : 6;

  __device__ __forceinline__ static Pair as_pair(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }
  __device__ __forceinline__ static uint32_t bits_of(Pair pair) {
    return reinterpret_cast<const uint32_t&>(pair);
  }
  __device__ __forceinline__ static uint32_t pair_of(float2 two) {
    return pack_pair(two.x, two.y, kHalf ? NG_FLOAT16 : NG_BFLOAT16);
  }

  __device__ __forceinline__ static uint32_t from_e4m3(uint32_t two) {
    if constexpr (kHalf) {
      return bits_of(Pair(__nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(two), __NV_E4M3)));
    } else {
      return pair_of(unpack_e4m3(two));
    }
  }

  // Bytes kAt and kAt + 1, each as its low seven bits less 128 for its sign. In bf16 the sign lands in the
  // exponent, where it doubles the base, and so adds 128 too.
  template <int kAt>
  __device__ __forceinline__ static uint32_t from_int8(uint32_t four) {
    const uint32_t two = ptx::prmt(four, 0, 0x4140 + kAt * 0x101);
    return bits_of(__hsub2(as_pair(ptx::lop3_and_xor(two, 0x007F007F, kInt8BaseBits)),
                           as_pair(ptx::lop3_and_xor(two, 0x00800080, kInt8BaseBits))));
  }

  template <int kFrom, int kTo>
  __device__ __forceinline__ static uint32_t moved(uint32_t bits) {
    return bits << (kTo - least(kTo, kFrom)) >> (kFrom - least(kTo, kFrom));
  }

  // The nibbles at bits kAt and kAt + 16.
  template <int kAt>
  __device__ __forceinline__ static uint32_t decode(uint32_t nibbles, uint32_t word) {
    if constexpr (kDecoder == Decoder::kInt4) {
      const uint32_t base_plus_8_plus_value =
          ptx::lop3_and_xor(moved<kAt, 1>(nibbles), 0x001E001E, kInt4BaseBits | 0x00100010);
      return bits_of(__hsub2(as_pair(base_plus_8_plus_value), as_pair(word)));
    } else {
      const uint32_t tiny =
          (moved<kAt, kE2m1Bit>(nibbles) & 0x00070007U << kE2m1Bit) | (moved<kAt, 12>(nibbles) & 0x80008000);
      const Pair values = __hmul2(as_pair(tiny), as_pair(kE2m1FactorBits));
      return bits_of(kHasTwoLevels ? __hmul2(values, as_pair(word)) : values);
    }
  }
};

}  // namespace ng::gpu
