// The MMAs that every GPU from Ada on has. Each does accum += a x b^T, for 16 rows of a, 8 rows of b and 32
// bytes of K. Lane 4g + t gives eight bytes of a's rows g and g + 8 and the same eight of b's row g. Its
// accumulators are those of a's two rows with b's rows 2t and 2t + 1.
#pragma once

#include <cstdint>

namespace ng::ptx {

#define NG_DEFINE_MMA(name, shape, type)                                                          \
  __device__ __forceinline__ void name(float(&accum)[4], uint2 upper_a, uint2 lower_a, uint2 b) { \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
        : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])                          \
        : "r"(upper_a.x), "r"(lower_a.x), "r"(upper_a.y), "r"(lower_a.y), "r"(b.x), "r"(b.y));    \
  }

NG_DEFINE_MMA(mma_e4m3, "m16n8k32", "e4m3")
NG_DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
NG_DEFINE_MMA(mma_f16, "m16n8k16", "f16")
NG_DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")

#undef NG_DEFINE_MMA

}  // namespace ng::ptx
