// Weights times their scales, in bf16 or fp16, for Hopper's weight-only loop. A product is rounded once;
// those of MXFP4, NVFP4 and MXFP8 are exact.
//
// A nibble that is masked where it lies is a tiny 16-bit number already, so one multiply-add makes it a
// weight. The factor would overflow for all but small scales, and so weights are kept in units of kUnit. A
// scale that is too large even then, or a zero point, takes a second step.
//
//   bool quick(scale, dtype, Factors&)   for one step; false if this scale needs two
//   Factors plain(zero), rest(scale)     for the first and the second of two
//   from_word<i>(word, Factors)          nibbles i and i + 4
//   from_byte<i>(word, Factors)          the two nibbles of the byte that the thread's place in its quad
//   names
#pragma once

#include "cuda/formats/traits.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/pairs.cuh"
#include "cuda/ptx/shuffle.cuh"

namespace ng::gpu {

// Each is a pair of 16-bit numbers.
struct Factors {
  uint32_t times, plus;
};

constexpr uint32_t bf16_power(int exponent) { return static_cast<uint32_t>(127 + exponent) << 7; }

// Picks the thread's byte of one word for a low half, and of a second word for a high half.
__device__ __forceinline__ uint32_t own_bytes(uint32_t low, uint32_t high) {
  return ptx::prmt(low, high, 0x400 + threadIdx.x % 4 * 0x101);
}

template <WeightFormat kWeights, MmaType kType, Decoder = info_of(kWeights).decoder>
struct Scaled;

// In fp16 the scales must be fp16 too. That type has no room for a unit, and always takes two steps.
template <WeightFormat kWeights, MmaType kType>
struct Scaled<kWeights, kType, Decoder::kInt4> {
  static constexpr bool kHalf = kType == MmaType::kFloat16;
  static constexpr float kUnit = kHalf ? 1.0F : 0x1p8F;
  using Pairs = ptx::Pairs<kHalf>;

  // Bits 0 to 7 of a bf16 count in steps of 2^-133, and those of an fp16 from 1024 up in ones.
  static constexpr uint32_t kBase = kHalf ? 0x64006400 : 0;
  static constexpr uint32_t kSteps = kHalf ? 0x2C003C00 : bf16_power(125) | bf16_power(121) << 16;

  __device__ __forceinline__ static bool quick(const uint8_t* scale, ng_format dtype, Factors& factors) {
    if constexpr (kHalf) return false;
    constexpr uint32_t kOffset = (0x8000 | bf16_power(-5)) * 0x10001;
    const uint32_t bits = *reinterpret_cast<const uint16_t*>(scale);
    factors = {Pairs::mul(Pairs::low(bits), kSteps), Pairs::mul(Pairs::low(bits), kOffset)};
    return (dtype == NG_BFLOAT16) & ((bits & 0x7FFF) < bf16_power(3));
  }

  __device__ __forceinline__ static Factors plain(int zero) {
    const auto offset = static_cast<float>(-8 - zero);
    return {kSteps, kHalf ? pack_pair(offset - 1024, offset - 64, NG_FLOAT16)
                          : pack_bf16(offset / kUnit, offset / kUnit)};
  }

  // A wider scale is the sum of the pair.
  __device__ __forceinline__ static uint32_t rest(const uint8_t* scale, ng_format dtype) {
    if constexpr (kHalf) return *reinterpret_cast<const uint16_t*>(scale);
    const float value = load_shared_scale<kWeights>(scale, dtype);
    return pack_bf16(value, value - unpack_bf16(pack_bf16(value, 0.0F)).x);
  }
  __device__ __forceinline__ static bool has_two_terms(ng_format dtype) {
    return !kHalf && dtype != NG_BFLOAT16;
  }

  __device__ __forceinline__ static uint32_t from_word(uint32_t word, int i, int /*index*/, Factors by) {
    const int up = i % 2 * 4;
    const uint32_t codes = ptx::lop3_and_xor(word >> i / 2 * 8, 0x000F000F << up, kBase | 0x00080008 << up);
    return up == 0 ? Pairs::fma(codes, Pairs::low(by.times), Pairs::low(by.plus))
                   : Pairs::fma(codes, Pairs::high(by.times), Pairs::high(by.plus));
  }
  __device__ __forceinline__ static uint32_t from_byte(uint32_t word, int /*index*/, Factors by) {
    return Pairs::fma(ptx::lop3_and_xor(own_bytes(word, word), 0x00F0000F, kBase | 0x00800008), by.times,
                      by.plus);
  }
};

// A code in bf16's lowest exponents and highest mantissa bit is its value times 2^-126. `index` counts the
// words of 32 weights, of which NVFP4's halves have different scales.
template <WeightFormat kWeights>
struct Scaled<kWeights, MmaType::kBfloat16, Decoder::kE2m1> {
  static constexpr bool kTwoScales = group_k_of(kWeights) == 16;
  static constexpr float kUnit = 0x1p8F;
  static constexpr int kRise = 126 - 8;
  using Pairs = ptx::Pairs<false>;

  __device__ __forceinline__ static bool quick(const uint8_t* scale, ng_format /*dtype*/, Factors& factors) {
    if constexpr (kTwoScales) {
      const float2 two = unpack_e4m3(scale[0] | scale[1] << 8);
      factors.times = Pairs::mul(pack_bf16(two.x, two.y), bf16_power(kRise) * 0x10001);
      return true;
    }
    factors.times = (*scale + kRise) << 7;
    return *scale + kRise < 255;
  }

  __device__ __forceinline__ static Factors plain(int /*zero*/) { return {bf16_power(kRise)}; }
  __device__ __forceinline__ static uint32_t rest(const uint8_t* scale, ng_format /*dtype*/) {
    return __float_as_uint(decode_e8m0(*scale)) >> 16;
  }
  __device__ __forceinline__ static bool has_two_terms(ng_format /*dtype*/) { return false; }

  __device__ __forceinline__ static uint32_t from_word(uint32_t word, int i, int index, Factors by) {
    const uint32_t nibbles = word >> i / 2 * 8;
    return scaled(i % 2 == 0 ? (nibbles & 0x000F000F) * 0x1040 : (nibbles & 0x00F000F0) * 0x104, index, by);
  }
  // With a constant 16 this would be a shift, on the pipe that the masks keep full.
  __device__ __forceinline__ static uint32_t from_byte(uint32_t word, int index, Factors by) {
    return scaled((own_bytes(word * (blockDim.z + 15), word) & 0x00F000F0) * 0x104, index, by);
  }

 private:
  // `copies` has each code twice: once with its magnitude in place, and once with its sign.
  __device__ __forceinline__ static uint32_t scaled(uint32_t copies, int index, Factors by) {
    return Pairs::mul(copies & 0x81C081C0,
                      kTwoScales && index >= 2 ? Pairs::high(by.times) : Pairs::low(by.times));
  }
};

// These have twice the time for each weight, and go through FP32. `times` is such a scale.
template <WeightFormat kWeights>
struct Scaled<kWeights, MmaType::kBfloat16, Decoder::kE4m3> {
  static constexpr float kUnit = 1.0F;

  __device__ __forceinline__ static uint32_t from_bytes(uint32_t two, Factors by) {
    const float2 values = unpack_e4m3(two);
    return pack_bf16(values.x * __uint_as_float(by.times), values.y * __uint_as_float(by.times));
  }
};

}  // namespace ng::gpu
