// The GEMM for AVX-512 (F and BW).
#ifdef __x86_64__

// GCC 12 warns about the undefined operands inside its own AVX-512 intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define NG_SIMD __attribute__((target("avx512f,avx512bw,avx2,fma,f16c")))
#include "cpu/gemm_kernel.hpp"

namespace ng::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  static constexpr int kTileRows = 3;
  static constexpr int kTileCols = 8;
  static constexpr int kDecodeWidth = 32;
  static constexpr float kE4m3Factor = 256.0F;

  NG_SIMD_INLINE static Vector load(const float* source) { return _mm512_loadu_ps(source); }
  NG_SIMD_INLINE static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return _mm512_fmadd_ps(a, b, sum);
  }

  // Through fp16, as gemm_avx2.cpp explains.
  template <int Width>
  NG_SIMD_INLINE static void decode_e4m3(const uint8_t* codes, float scale, Vector* vectors) {
    const __m256i bytes =
        Width == 32 ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes))
                    : _mm256_zextsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    const __m512i moved = _mm512_slli_epi16(_mm512_cvtepi8_epi16(bytes), 7);
    const __m512i next = _mm512_add_epi16(moved, _mm512_set1_epi16(0x80));
    constexpr int kAXorBAndC = 0x78;
    const __m512i halves = _mm512_ternarylogic_epi32(moved, next, _mm512_set1_epi16(0x4000), kAXorBAndC);
    vectors[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves)) * scale;
    if constexpr (Width == 32) vectors[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)) * scale;
  }

  // Each lane moves its own nibble to the bottom of a word, where it indexes the sixteen scaled values.
  template <Decoder Kind>
  NG_SIMD_INLINE static void decode_nibbles(const uint8_t* codes, float scale, Vector* vectors) {
    const Vector values = load(kValues<Kind, 16>.data()) * scale;
    const __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
    const __m512i low = _mm512_broadcastd_epi32(_mm_loadu_si32(codes));
    const __m512i words = _mm512_mask_broadcastd_epi32(low, 0xFF00, _mm_loadu_si32(codes + 4));
    *vectors = _mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts), values);
  }

  NG_SIMD_INLINE static void decode_int8(const uint8_t* codes, float scale, Vector* vectors) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    *vectors = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes)) * scale;
  }

  // Within each 128 bits: the sums of a, b, c and d.
  NG_SIMD_INLINE static Vector sum_quads(Vector a, Vector b, Vector c, Vector d) {
    const Vector ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const Vector cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    return _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  }

  NG_SIMD_INLINE static void add_totals(const Vector* sums, float* out) {
    const Vector low = sum_quads(sums[0], sums[1], sums[2], sums[3]);
    const Vector high = sum_quads(sums[4], sums[5], sums[6], sums[7]);
    const Vector pairs = _mm512_shuffle_f32x4(low, high, 0x44) + _mm512_shuffle_f32x4(low, high, 0xEE);
    const Vector totals = _mm512_shuffle_f32x4(pairs, pairs, 0x08) + _mm512_shuffle_f32x4(pairs, pairs, 0x0D);
    _mm256_storeu_ps(out, _mm256_loadu_ps(out) + _mm512_castps512_ps256(totals));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kernels_for<Avx512>();

}  // namespace ng::cpu

#endif
