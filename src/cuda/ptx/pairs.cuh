// Arithmetic on the two 16-bit numbers of a word: fp16 if kHalf, and otherwise bf16. Subnormals are kept.
#pragma once

#include <cstdint>

namespace ng::ptx {

template <bool kHalf>
struct Pairs {
  __device__ __forceinline__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kHalf) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if constexpr (!kHalf) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  __device__ __forceinline__ static uint32_t mul(uint32_t a, uint32_t b) {
    if constexpr (kHalf) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (!kHalf) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  // One of them twice. As an operand of the above, that costs nothing.
  __device__ __forceinline__ static uint32_t low(uint32_t pair) {
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %0;\nmov.b32 %0, {a, a};\n}" : "+r"(pair));
    return pair;
  }
  __device__ __forceinline__ static uint32_t high(uint32_t pair) {
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %0;\nmov.b32 %0, {b, b};\n}" : "+r"(pair));
    return pair;
  }
};

}  // namespace ng::ptx
