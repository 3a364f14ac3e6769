// The GEMM for any processor, in the compiler's generic 128-bit vectors.
#include <array>
#include <cstring>

#define NG_SIMD
#include "cpu/gemm_kernel.hpp"

namespace ng::cpu {
namespace {

// The two values of each byte.
template <Decoder Kind>
constexpr auto kPairs = [] {
  std::array<std::array<float, 2>, 256> pairs{};
  for (size_t code = 0; code < pairs.size(); ++code)
    pairs[code] = {kValues<Kind, 16>[code % 16], kValues<Kind, 16>[code / 16]};
  return pairs;
}();

struct Portable {
  using Vector = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kTileRows = 2;
  static constexpr int kTileCols = 4;
  static constexpr int kDecodeWidth = 16;
  static constexpr float kE4m3Factor = 1.0F;

  static Vector load(const float* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof(vector));
    return vector;
  }

  static Vector multiply_add(Vector a, Vector b, Vector sum) { return a * b + sum; }

  template <Decoder Kind, int Width>
  static void decode_bytes(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < Width / kLanes; ++part, codes += kLanes) {
      const auto& value = kValues<Kind, 256>;
      vectors[part] = Vector{value[codes[0]], value[codes[1]], value[codes[2]], value[codes[3]]} * scale;
    }
  }

  template <int Width>
  static void decode_e4m3(const uint8_t* codes, float scale, Vector* vectors) {
    decode_bytes<Decoder::kE4m3, Width>(codes, scale, vectors);
  }

  static void decode_int8(const uint8_t* codes, float scale, Vector* vectors) {
    decode_bytes<Decoder::kInt8, kDecodeWidth>(codes, scale, vectors);
  }

  template <Decoder Kind>
  static void decode_nibbles(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < kDecodeWidth / kLanes; ++part, codes += kLanes / 2) {
      const auto& low = kPairs<Kind>[codes[0]];
      const auto& high = kPairs<Kind>[codes[1]];
      vectors[part] = Vector{low[0], low[1], high[0], high[1]} * scale;
    }
  }

  static void add_totals(const Vector* sums, float* out) {
    NG_UNROLL for (int col = 0; col < kTileCols; ++col) {
      out[col] += (sums[col][0] + sums[col][1]) + (sums[col][2] + sums[col][3]);
    }
  }
};

}  // namespace

constinit const Kernels kPortableKernels = kernels_for<Portable>();

}  // namespace ng::cpu
