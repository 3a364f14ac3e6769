// wgmma's A operand for 16-bit tokens: a K tile of weights, decoded and scaled in registers.
#pragma once

#include "cuda/formats/scaled.cuh"
#include "cuda/sm90/mainloop/mma.cuh"

namespace ng::sm90 {

using WideFragment = Fragment<2 * kTileK>;  // a K tile of 16-bit weights

// A thread's two weight rows in one half. Thread t of a quad reads the scales of the K tile's tth 32 weights.
// Where the tokens are in fragment order it also decodes just those, which takes a quarter fewer
// instructions; otherwise it has two weights of every eight, and gets their scales from its neighbours.
template <class Config>
class ScaledRows {
 public:
  using Scaled = gpu::Scaled<Config::kFormat, Config::kMma>;
  static constexpr bool kNibbles = Config::kRowBytes < kTileK;

  // Returns whether one step makes the weights.
  __device__ __forceinline__ bool load_factors(const auto& tables, int half) {
    bool quick = !tables.has_zeros();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint8_t* scale = tables.scale(half, r);
      if constexpr (kNibbles) {
        quick &= Scaled::quick(scale, tables.dtype(), factors_[r]);
      } else {
        factors_[r].times =
            __float_as_uint(tables.has_scales() ? gpu::load_scale(scale, tables.dtype()) : 1.0F);
      }
    }
    return quick;
  }

  __device__ __forceinline__ void leave_scales_out(const auto& tables, int half) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      factors_[r] = Scaled::plain(tables.has_zeros() ? static_cast<int8_t>(*tables.zero(half, r)) : 0);
  }

  // `rows` are the warp's sixteen, in the swizzle of their length.
  __device__ __forceinline__ void decode(WideFragment& fragment, const uint8_t* rows) const {
    const int g = threadIdx.x % gpu::kLanes / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint8_t* row = rows + (g + 8 * r) * Config::kRowBytes;
      uint32_t words[4];
      if constexpr (Config::kInFragmentOrder) load_words(words, row + (t ^ g / 2) * 16);
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        const gpu::Factors by{of_group(factors_[r].times, group),
                              kHasOffset ? of_group(factors_[r].plus, group) : 0};
        if constexpr (kNibbles && !Config::kInFragmentOrder) load_words(words, row + (group ^ g / 2) * 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& pair = fragment.steps[2 * group + i / 2][i % 2 * 2 + r];
          if constexpr (Config::kInFragmentOrder) {
            pair = Scaled::from_word(words[group], i, group, by);
          } else if constexpr (kNibbles) {
            pair = Scaled::from_byte(words[i], i, by);
          } else {
            const uint8_t* two = row + ((2 * group + i / 2) ^ g) * 16 + i % 2 * 8 + 2 * t;
            pair = Scaled::from_bytes(*reinterpret_cast<const uint16_t*>(two), by);
          }
        }
      }
    }
  }

  template <bool kTwoTerms>
  __device__ __forceinline__ static void apply_scales(WideFragment& fragment, const auto& tables, int half) {
    using Pairs = typename Scaled::Pairs;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t own = Scaled::rest(tables.scale(half, r), tables.dtype());
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        const uint32_t scale = of_group(own, group);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& pair = fragment.steps[2 * group + i / 2][i % 2 * 2 + r];
          pair = kTwoTerms ? Pairs::fma(pair, Pairs::low(scale), Pairs::mul(pair, Pairs::high(scale)))
                           : Pairs::mul(pair, Pairs::low(scale));
        }
      }
    }
  }

 private:
  static constexpr bool kHasOffset = info_of(Config::kFormat).zero_point;

  __device__ __forceinline__ static void load_words(uint32_t (&words)[4], const uint8_t* from) {
    *reinterpret_cast<uint4*>(words) = *reinterpret_cast<const uint4*>(from);
  }
  __device__ __forceinline__ static uint32_t of_group(uint32_t own, int group) {
    return Config::kInFragmentOrder ? own : __shfl_sync(gpu::kWholeWarp, own, group, 4);
  }

  gpu::Factors factors_[2];
};

// Decodes kAtOnce halves, from `first` on. `memory` has the warp's rows of the first half, and `tables` say
// where the thread's scales and zero points are. Both ways of scaling give the same bits.
template <class Config, int kAtOnce>
__device__ __forceinline__ void decode_halves(WideFragment (&weights)[kAtOnce], int first, const auto& tables,
                                              const uint8_t* memory) {
  using Rows = ScaledRows<Config>;
  constexpr bool kMayTakeTwoSteps = Rows::kNibbles && !info_of(Config::kFormat).global_scale;
  Rows rows[kAtOnce];
  bool quick = true;
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) quick &= rows[i].load_factors(tables, first + i);
  if constexpr (kMayTakeTwoSteps) {
    quick = Config::kMma == MmaType::kBfloat16 && __all_sync(gpu::kWholeWarp, quick);
#pragma unroll
    for (int i = 0; !quick && i < kAtOnce; ++i) rows[i].leave_scales_out(tables, first + i);
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    rows[i].decode(weights[i], memory + (first + i) * kHalfN * Config::kRowBytes);
  if constexpr (kMayTakeTwoSteps) {
    if (!quick) {
      const bool two_terms = Rows::Scaled::has_two_terms(tables.dtype());
#pragma unroll
      for (int i = 0; two_terms && i < kAtOnce; ++i)
        Rows::template apply_scales<true>(weights[i], tables, first + i);
#pragma unroll
      for (int i = 0; !two_terms && i < kAtOnce; ++i)
        Rows::template apply_scales<false>(weights[i], tables, first + i);
    }
  }
#pragma unroll
  for (WideFragment& fragment : weights) pin(fragment);
}

template <MmaType kType, int kSize>
__device__ __forceinline__ void wide_mma(float (&sums)[kSize], const uint32_t (&a)[4], uint64_t b,
                                         int accumulate) {
  if constexpr (kType == MmaType::kFloat16) ptx::wgmma_f16(sums, a, b, accumulate);
  if constexpr (kType == MmaType::kBfloat16) ptx::wgmma_bf16(sums, a, b, accumulate);
}

}  // namespace ng::sm90
