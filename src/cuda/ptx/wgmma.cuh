// Hopper's warpgroup matrix instructions for e4m3.
#pragma once

#include <cstdint>

namespace ng::ptx {

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most kPending groups are in flight. Naming `sums` keeps their reads after it.
template <int kPending, int kCount>
__device__ __forceinline__ void wgmma_wait_group(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Describes 128-byte rows in the 128-byte swizzle, in groups of eight rows 1024 bytes apart.
// `sixteenths` is the shared address divided by 16.
__device__ __forceinline__ uint64_t wgmma_descriptor(uint32_t sixteenths) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  return static_cast<uint64_t>(kSwizzle128 | 1024 / 16) << 32 | sixteenths;
}

// clang-format off
#define NG_NAMES_8 "%3,%4,%5,%6"
#define NG_NAMES_16 NG_NAMES_8 ",%7,%8,%9,%10"
#define NG_NAMES_32 NG_NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NG_NAMES_48 NG_NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define NG_NAMES_64 NG_NAMES_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define NG_NAMES_128 NG_NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50" \
                                 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define NG_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NG_SUMS_8 NG_FOUR(0)
#define NG_SUMS_16 NG_SUMS_8, NG_FOUR(4)
#define NG_SUMS_32 NG_SUMS_16, NG_FOUR(8), NG_FOUR(12)
#define NG_SUMS_48 NG_SUMS_32, NG_FOUR(16), NG_FOUR(20)
#define NG_SUMS_64 NG_SUMS_48, NG_FOUR(24), NG_FOUR(28)
#define NG_SUMS_128 NG_SUMS_64, NG_FOUR(32), NG_FOUR(36), NG_FOUR(40), NG_FOUR(44), \
                                NG_FOUR(48), NG_FOUR(52), NG_FOUR(56), NG_FOUR(60)

// d (+)= a [64 x 32] times b [N x 32] transposed. The inputs are listed as outputs so that they are
// numbered alike at every N.
#define NG_WGMMA(N)                                                                                         \
  __device__ __forceinline__ void wgmma_e4m3(float (&d)[N / 2], uint64_t a, uint64_t b, int accumulate) {   \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"                                                \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NG_NAMES_##N "}, %0, %1, p, 1, 1;\n}" \
                 : "+l"(a), "+l"(b), "+r"(accumulate), NG_SUMS_##N);                                        \
  }
NG_WGMMA(8) NG_WGMMA(16) NG_WGMMA(32) NG_WGMMA(48) NG_WGMMA(64) NG_WGMMA(128)
// clang-format on

}  // namespace ng::ptx
