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

struct Portable {
  using Vector = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kTileRows = 2;
  static constexpr int kTileCols = 4;
  static constexpr int kDecodeWidth = 16;
  static constexpr float kScaleFactor = 1.0F;

  static Vector load(const float* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof(vector));
    return vector;
  }

  static Vector multiply_add(Vector a, Vector b, Vector sum) { return a * b + sum; }

  template <int Width>
  static void decode(const uint8_t* codes, float scale, Vector* vectors) {
    NG_UNROLL for (int part = 0; part < Width / kLanes; ++part, codes += kLanes) {
      const auto& value = kE4m3Values;
      vectors[part] = Vector{value[codes[0]], value[codes[1]], value[codes[2]], value[codes[3]]} * scale;
    }
  }

  static void add_totals(const Vector* sums, float* out) {
    NG_UNROLL for (int col = 0; col < kTileCols; ++col) {
      out[col] += (sums[col][0] + sums[col][1]) + (sums[col][2] + sums[col][3]);
    }
  }
};

}  // namespace

void multiply_portable(const Product& product) { ProductKernel<Portable>::run(product); }

}  // namespace ng::cpu
