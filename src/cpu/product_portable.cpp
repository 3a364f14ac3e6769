// The product for any processor, in the compiler's generic 128-bit vectors.
#include <array>
#include <cstring>

#define NG_SIMD
#include "cpu/product_kernel.hpp"

namespace ng::cpu {
namespace {

constexpr std::array<float, 256> kE4m3Values = [] {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) values[code] = from_e4m3(static_cast<uint8_t>(code));
  return values;
}();

// The two values of each byte.
constexpr std::array<std::array<float, 2>, 256> kInt4Pairs = [] {
  std::array<std::array<float, 2>, 256> pairs{};
  for (size_t code = 0; code < pairs.size(); ++code) {
    pairs[code] = {from_int4(static_cast<uint8_t>(code)), from_int4(static_cast<uint8_t>(code >> 4))};
  }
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

  template <int Width>
  static void decode_e4m3(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < Width / kLanes; ++part, codes += kLanes) {
      const auto& value = kE4m3Values;
      vectors[part] = Vector{value[codes[0]], value[codes[1]], value[codes[2]], value[codes[3]]} * scale;
    }
  }

  static void decode_int4(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < kDecodeWidth / kLanes; ++part, codes += kLanes / 2) {
      const auto& low = kInt4Pairs[codes[0]];
      const auto& high = kInt4Pairs[codes[1]];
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

void multiply_portable(const Product& product) { multiply_with<Portable>(product); }

}  // namespace ng::cpu
