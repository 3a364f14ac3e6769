// The FP8 MMA that every GPU from Ada on has.
#pragma once

#include <cstdint>

namespace ng::ptx {

// accum += a x b^T, for 16 rows of a, 8 rows of b and 32 of K. Lane 4g + t gives eight bytes of a's rows g
// and g + 8 and the same eight of b's row g. Its accumulators are those of a's two rows with b's rows 2t and
// 2t + 1.
__device__ __forceinline__ void mma_e4m3(float (&accum)[4], uint2 upper_a, uint2 lower_a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(upper_a.x), "r"(lower_a.x), "r"(upper_a.y), "r"(lower_a.y), "r"(b.x), "r"(b.y));
}

}  // namespace ng::ptx
