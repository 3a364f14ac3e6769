// The GEMM for AVX2 with FMA and F16C.
#ifdef __x86_64__

#include <immintrin.h>

#define NG_SIMD __attribute__((target("avx2,fma,f16c")))
#include "cpu/gemm_kernel.hpp"

namespace ng::cpu {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8;
  static constexpr int kTileRows = 3;
  static constexpr int kTileCols = 4;
  static constexpr int kDecodeWidth = 16;
  static constexpr float kE4m3Factor = 256.0F;

  NG_SIMD_INLINE static Vector load(const float* source) { return _mm256_loadu_ps(source); }
  NG_SIMD_INLINE static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return _mm256_fmadd_ps(a, b, sum);
  }

  // An e4m3 code moved into fp16's fields is 1/256 of its value, subnormals included. Fp16's top exponent bit
  // is left over: it must be set for NaN alone, the one code where adding 1 carries into that bit.
  template <int Width>
  NG_SIMD_INLINE static void decode_e4m3(const uint8_t* codes, float scale, Vector* vectors) {
    static_assert(Width == 16);
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    const __m256i next = _mm256_add_epi16(moved, _mm256_set1_epi16(0x80));
    const __m256i halves = _mm256_xor_si256(moved, _mm256_and_si256(next, _mm256_set1_epi16(0x4000)));
    vectors[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * scale;
    vectors[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * scale;
  }

  // Each lane moves its own nibble to the top of a word. An int4 goes back down with its sign; an e2m1 leaves
  // its sign there, and its other three bits index the scaled magnitudes.
  template <Decoder Kind>
  NG_SIMD_INLINE static void decode_nibbles(const uint8_t* codes, float scale, Vector* vectors) {
    const __m256i shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
    NG_UNROLL for (int part = 0; part < 2; ++part, codes += 4) {
      const __m256i top = _mm256_sllv_epi32(_mm256_broadcastd_epi32(_mm_loadu_si32(codes)), shifts);
      const __m256i nibbles = _mm256_srai_epi32(top, 28);
      if constexpr (Kind == Decoder::kInt4) {
        vectors[part] = _mm256_cvtepi32_ps(nibbles) * scale;
      } else {
        static_assert(Kind == Decoder::kE2m1);
        const Vector magnitudes = _mm256_permutevar8x32_ps(load(kValues<Kind, 8>.data()) * scale, nibbles);
        vectors[part] =
            _mm256_xor_ps(magnitudes, _mm256_and_ps(_mm256_castsi256_ps(top), _mm256_set1_ps(-0.0F)));
      }
    }
  }

  NG_SIMD_INLINE static void decode_int8(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < 2; ++part, codes += kLanes) {
      vectors[part] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes))) * scale;
    }
  }

  NG_SIMD_INLINE static void add_totals(const Vector* sums, float* out) {
    const Vector halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    _mm_storeu_ps(out,
                  _mm_loadu_ps(out) + (_mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1)));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kernels_for<Avx2>();

}  // namespace ng::cpu

#endif
