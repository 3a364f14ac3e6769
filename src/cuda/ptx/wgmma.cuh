// Hopper's warpgroup matrix instructions. Each takes 32 bytes of K.
#pragma once

#include <cstdint>

namespace ng::ptx {

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most kPending groups are in flight.
template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Naming `accum` keeps their reads after the wait.
template <int kPending, int kCount>
__device__ __forceinline__ void wgmma_wait_group(float (&accum)[kCount]) {
  wgmma_wait_group<kPending>();
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accum[i])::"memory");
}

// Describes 128-byte rows in the 128-byte swizzle, in groups of eight rows 1024 bytes apart.
// `sixteenths` is the shared address divided by 16.
__device__ __forceinline__ uint64_t wgmma_descriptor(uint32_t sixteenths) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  return static_cast<uint64_t>(kSwizzle128 | 1024 / 16) << 32 | sixteenths;
}

// clang-format off
#define NG_NAMES_8 "%0,%1,%2,%3"
#define NG_NAMES_16 NG_NAMES_8 ",%4,%5,%6,%7"
#define NG_NAMES_32 NG_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NG_NAMES_48 NG_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NG_NAMES_64 NG_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NG_NAMES_72 NG_NAMES_64 ",%32,%33,%34,%35"
#define NG_NAMES_80 NG_NAMES_72 ",%36,%37,%38,%39"
#define NG_NAMES_96 NG_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NG_NAMES_112 NG_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NG_NAMES_128 NG_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NG_NAMES_144 NG_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NG_NAMES_160 NG_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NG_NAMES_192 NG_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NG_NAMES_256                                                                 \
  NG_NAMES_192                                                                       \
      ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
      ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define NG_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NG_8(i) NG_4(i), NG_4(i + 4)
#define NG_32(i) NG_8(i), NG_8(i + 8), NG_8(i + 16), NG_8(i + 24)
#define NG_ACCUM_8 NG_4(0)
#define NG_ACCUM_16 NG_8(0)
#define NG_ACCUM_32 NG_ACCUM_16, NG_8(8)
#define NG_ACCUM_48 NG_ACCUM_32, NG_8(16)
#define NG_ACCUM_64 NG_32(0)
#define NG_ACCUM_72 NG_ACCUM_64, NG_4(32)
#define NG_ACCUM_80 NG_ACCUM_64, NG_8(32)
#define NG_ACCUM_96 NG_ACCUM_80, NG_8(40)
#define NG_ACCUM_112 NG_ACCUM_96, NG_8(48)
#define NG_ACCUM_128 NG_ACCUM_64, NG_32(32)
#define NG_ACCUM_144 NG_ACCUM_128, NG_8(64)
#define NG_ACCUM_160 NG_ACCUM_144, NG_8(72)
#define NG_ACCUM_192 NG_ACCUM_128, NG_32(64)
#define NG_ACCUM_256 NG_ACCUM_192, NG_32(96)
#define NG_INSTRUCTION(N, TYPES, ACCUMULATE, B, A, MORE)  \
  "{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" NG_NAMES_##N "}, " A ", " B ", p, 1, 1" MORE ";\n}"

// d (+)= a [64 rows] times b [N rows] transposed. The strings name the operands that follow the N / 2
// accumulators.
#define NG_WGMMA(N, ACCUMULATE, B, A)                                                                    \
  __device__ __forceinline__ void wgmma_e4m3(float(&d)[N / 2], uint64_t a, uint64_t b, int accumulate) { \
    asm volatile(NG_INSTRUCTION(N, "k32.f32.e4m3.e4m3", ACCUMULATE, B, A, "")                            \
                 : NG_ACCUM_##N                                                                          \
                 : "r"(accumulate), "l"(b), "l"(a));                                                     \
  }
// The same with a in registers. With g = lane / 4 and t = lane % 4, a[2j + r] is row g + 8r of the warp's
// sixteen, and bytes 16j + 4t to 16j + 4t + 3.
#define NG_OF_TYPE(NAME, TYPES, MORE, N, ACCUMULATE, B, A)                                                    \
  __device__ __forceinline__ void NAME(float(&d)[N / 2], const uint32_t(&a)[4], uint64_t b, int accumulate) { \
    asm volatile(NG_INSTRUCTION(N, TYPES, ACCUMULATE, B, A, MORE)                                             \
                 : NG_ACCUM_##N                                                                               \
                 : "r"(accumulate), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                      \
  }
#define NG_WGMMA_FROM_REGISTERS(...)                              \
  NG_OF_TYPE(wgmma_e4m3, "k32.f32.e4m3.e4m3", "", __VA_ARGS__)    \
  NG_OF_TYPE(wgmma_bf16, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__) \
  NG_OF_TYPE(wgmma_f16, "k16.f32.f16.f16", ", 0", __VA_ARGS__)
NG_WGMMA(8, "%4", "%5", "%6")
NG_WGMMA(16, "%8", "%9", "%10")
NG_WGMMA(32, "%16", "%17", "%18")
NG_WGMMA(48, "%24", "%25", "%26")
NG_WGMMA(64, "%32", "%33", "%34")
NG_WGMMA(96, "%48", "%49", "%50")
NG_WGMMA(128, "%64", "%65", "%66")
NG_WGMMA(160, "%80", "%81", "%82")
NG_WGMMA(192, "%96", "%97", "%98")
NG_WGMMA(256, "%128", "%129", "%130")
NG_WGMMA_FROM_REGISTERS(8, "%4", "%5", "{%6,%7,%8,%9}")
NG_WGMMA_FROM_REGISTERS(16, "%8", "%9", "{%10,%11,%12,%13}")
NG_WGMMA_FROM_REGISTERS(32, "%16", "%17", "{%18,%19,%20,%21}")
NG_WGMMA_FROM_REGISTERS(48, "%24", "%25", "{%26,%27,%28,%29}")
NG_WGMMA_FROM_REGISTERS(64, "%32", "%33", "{%34,%35,%36,%37}")
NG_WGMMA_FROM_REGISTERS(72, "%36", "%37", "{%38,%39,%40,%41}")
NG_WGMMA_FROM_REGISTERS(80, "%40", "%41", "{%42,%43,%44,%45}")
NG_WGMMA_FROM_REGISTERS(96, "%48", "%49", "{%50,%51,%52,%53}")
NG_WGMMA_FROM_REGISTERS(112, "%56", "%57", "{%58,%59,%60,%61}")
NG_WGMMA_FROM_REGISTERS(128, "%64", "%65", "{%66,%67,%68,%69}")
NG_WGMMA_FROM_REGISTERS(144, "%72", "%73", "{%74,%75,%76,%77}")
NG_WGMMA_FROM_REGISTERS(192, "%96", "%97", "{%98,%99,%100,%101}")
NG_WGMMA_FROM_REGISTERS(256, "%128", "%129", "{%130,%131,%132,%133}")
// clang-format on

}  // namespace ng::ptx
