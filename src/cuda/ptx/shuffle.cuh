// Rearranging bytes in a thread, and 8 x 8 matrices of 16-bit values in a warp.
// Lane 4g + t holds columns 2t and 2t + 1 of such a matrix's row g.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Each of the selector's four low nibbles picks one of eight bytes. Unlike in __byte_perm, a nibble of 8 or
// more gives that byte's top bit, eight times.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// (bits & mask) ^ flips. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ uint32_t lop3_and_xor(uint32_t bits, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

__device__ __forceinline__ uint32_t lanemask_eq() {
  uint32_t mask;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(mask));
  return mask;
}

__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// In these two, lane 8m + g gives the shared address of row g of matrix m.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&four)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void stmatrix_x4(uint32_t row, const uint32_t* four) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(four[0]),
               "r"(four[1]), "r"(four[2]), "r"(four[3])
               : "memory");
}

// The same, but each matrix is stored transposed.
__device__ __forceinline__ void stmatrix_x4_trans(uint32_t row, const uint32_t* four) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
               : "memory");
}

}  // namespace ng::ptx
