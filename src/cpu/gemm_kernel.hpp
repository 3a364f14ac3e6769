// The GEMM, written once for any vector type. The including file defines NG_SIMD, the attribute that
// enables its instructions. Compiler flags would do that too, but would leak them into shared inline
// functions.
//
// Vector lanes run along K, as the weights are stored. Each output is summed lane by lane over a chunk of K,
// and the chunks' totals are added in order. Few rows decode the weights in registers; many rows decode a
// panel once and reuse it from L1. The arithmetic is the same, so the bits are too.
//
// `Simd` supplies: Vector, kLanes, kTileRows, kTileCols, load, multiply_add, add_totals,
// decode_e4m3<N>(codes, scale * kE4m3Factor, vectors) for N = 16 and N = kDecodeWidth, and
// decode_nibbles<Decoder>(codes, scale, vectors) and decode_int8(codes, scale, vectors) for 16 values.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>

#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"

#define NG_SIMD_INLINE NG_SIMD __attribute__((always_inline)) inline
#define NG_UNROLL _Pragma("GCC unroll 16")

// NOLINTBEGIN(modernize-avoid-c-arrays): a vector type loses its attributes inside std::array
namespace ng::cpu {

// The value of every code of a decoder.
template <Decoder Kind, size_t Codes>
inline constexpr auto kValues = []<size_t... Code>(std::index_sequence<Code...>) {
  return std::array{decode(Kind, Code)...};
}
(std::make_index_sequence<Codes>());

template <class Simd, WeightFormat Format>
class GemmKernel {
 public:
  NG_SIMD static void run(const GemmTask& task) {
    for (int m = 0; m < task.rows; ++m) {
      std::fill_n(task.out + m * task.out_stride, round_up(task.cols, kTileCols), 0.0F);
    }
    const int64_t depth = task.weights->cols;
    Panel panel;
    if (task.rows <= kTileRows) {
      // Bound by memory: walk the weights in the order they are stored.
      for (int n = 0; n < task.cols; n += kTileCols) {
        for (int64_t k = 0; k < depth; k += kChunk) {
          const Stored stored(task, n, k);
          if (stored.lacks_factor || stored.has_zeros) [[unlikely]] {
            panel.fill(stored);
            add_rows<kTileRows>(task, panel, 0, n, k);
          } else {
            add_rows<kTileRows>(task, stored, 0, n, k);
          }
        }
      }
      return;
    }
    // Bound by arithmetic: keep one chunk of the input in L2 while the weights pass by.
    for (int64_t k = 0; k < depth; k += kChunk) {
      for (int n = 0; n < task.cols; n += kTileCols) {
        panel.fill(Stored(task, n, k));
        for (int m = 0; m < task.rows; m += kTileRows) add_rows<kTileRows>(task, panel, m, n, k);
      }
    }
  }

 private:
  using Vector = typename Simd::Vector;
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kTileRows = Simd::kTileRows;
  static constexpr int kTileCols = Simd::kTileCols;
  static constexpr int kDecodeWidth = Simd::kDecodeWidth;
  static constexpr FormatInfo kFormat = info_of(Format);
  static constexpr bool kNibbles = kFormat.bits == 4;
  static constexpr int kDepthMultiple = is_group_scaled(Format) ? kDecodeWidth : 16;
  static constexpr int kScaleStep = group_k_of(Format);
  static constexpr int kChunk = 512;
  static constexpr float kFactor = kFormat.decoder == Decoder::kE4m3 ? Simd::kE4m3Factor : 1.0F;
  static constexpr float kLargestFolded = std::numeric_limits<float>::max() / kFactor;  // of the scales
  static_assert((kNibbles || kScaleStep % kDecodeWidth == 0) && kChunk % kScaleStep == 0);

  // One chunk of a tile's weight rows, where the caller keeps them. A ragged tile repeats its last row.
  struct Stored {
    const uint8_t* codes[kTileCols];
    int64_t next_tile;  // in bytes
    int depth;
    float scales[kChunk / kScaleStep * kTileCols];  // step after step
    bool lacks_factor = false;  // kFactor would overflow a scale, so it is left to the panel
    bool has_zeros = false;     // and so are these
    float scaled_zeros[kFormat.zero_point ? kChunk / kScaleStep * kTileCols : 1];

    NG_SIMD_INLINE Stored(const GemmTask& task, int n, int64_t k) {
      const Weights& weights = *task.weights;
      const int64_t stride = weights.row_stride * kFormat.bits / 8;
      const int last = task.cols - 1 - n;
      next_tile = kTileCols * stride;
      depth = static_cast<int>(std::min<int64_t>(kChunk, weights.cols - k));
      const uint8_t* first_code = address_of<uint8_t>(weights, task.group, task.first_row + n, k);
      NG_UNROLL for (int row = 0; row < kTileCols; ++row) {
        codes[row] = first_code + std::min(row, last) * stride;
      }
      with_codec(weights.scales.dtype, [&]<class Codec>(Codec) NG_SIMD {
        if constexpr (kFormat.scale_dtypes.has(Codec::kDtype)) read_scales<Codec>(task, n, k);
      });
      const auto for_each_scale = [&](auto visit) {
        for (int i = 0; i < depth / kScaleStep * kTileCols; ++i)
          visit(i, task.first_row + n + std::min(i % kTileCols, last), k + i / kTileCols * kScaleStep);
      };
      if (kFormat.zero_point && weights.zeros) {
        has_zeros = true;
        for_each_scale([&](int i, int64_t row, int64_t col) {
          scaled_zeros[i] = scales[i] * *scale_address<int8_t>(*weights.zeros, task.group, row, col);
        });
      }
      if (kFormat.global_scale && weights.global_scales) {
        for_each_scale([&](int i, int64_t row, int64_t /*col*/) {
          scales[i] *= *scale_address<float>(*weights.global_scales, task.group, row, 0);
        });
      }
    }

    template <class Codec>
    NG_SIMD_INLINE void read_scales(const GemmTask& task, int n, int64_t k) {
      using Code = typename Codec::Code;
      const Scales& layout = task.weights->scales;
      const int last = task.cols - 1 - n;
      const int steps = ceil_div(depth, kScaleStep);
      // A tile starts on a multiple of its height, so it straddles no block taller than one row.
      const Code* first = scale_address<Code>(layout, task.group, task.first_row + n, k);
      const int64_t row_step = layout.block_rows == 1 ? layout.row_stride : 0;
      const auto gather = [&](auto* target, auto convert) {
        for (int step = 0; step < steps; ++step, target += kTileCols) {
          const Code* column =
              first + block_of(int64_t{step} * kScaleStep, layout.block_cols) * layout.col_stride;
          if (row_step == 0) {
            std::fill_n(target, kTileCols, convert(*column));
          } else {
            NG_UNROLL for (int row = 0; row < kTileCols; ++row) target[row] =
                convert(column[std::min(row, last) * row_step]);
          }
        }
      };
      if constexpr (Codec::kDtype == NG_FLOAT32) {
        bool overflows = false;
        gather(scales, [&](float scale) {
          overflows |= std::abs(scale) > kLargestFolded;
          return scale * kFactor;
        });
        if (kFactor == 1.0F || !overflows) return;
      }
      // Narrow scales are decoded apart from the gather, in loops that vectorise.
      Code stored[kChunk / kScaleStep * kTileCols];
      gather(stored, std::identity());
      if constexpr (kFactor != 1.0F) {
        int32_t largest = 0;
        for (int i = 0; i < steps * kTileCols; ++i)
          largest = std::max(largest, magnitude_bits(Codec::decode(stored[i])));
        lacks_factor = largest > magnitude_bits(kLargestFolded);
      }
      const float factor = lacks_factor ? 1.0F : kFactor;
      for (int i = 0; i < steps * kTileCols; ++i) scales[i] = Codec::decode(stored[i]) * factor;
    }

    template <int Width>
    NG_SIMD_INLINE void read(int row, int k, Vector* vectors) const {
      const uint8_t* source = codes[row] + static_cast<unsigned>(k) / (8 / kFormat.bits);
      const float* scale = &scales[static_cast<unsigned>(k) / kScaleStep * kTileCols + row];
      // Rows are too short and too many for the hardware to see them coming.
      __builtin_prefetch(source + next_tile, 0, 2);
      if constexpr (kNibbles) {
        NG_UNROLL for (int first = 0; first < Width; first += 16) {
          Simd::template decode_nibbles<kFormat.decoder>(
              source + first / 2, scale[first / kScaleStep * kTileCols], vectors + first / kLanes);
        }
      } else if constexpr (kFormat.decoder == Decoder::kInt8) {
        NG_UNROLL for (int first = 0; first < Width; first += 16) {
          Simd::decode_int8(source + first, *scale, vectors + first / kLanes);
        }
      } else {
        static_assert(kFormat.decoder == Decoder::kE4m3);
        Simd::template decode_e4m3<Width>(source, *scale, vectors);
      }
    }
  };

  // The same chunk, decoded.
  struct Panel {
    Vector values[kChunk / kLanes][kTileCols];
    int depth;

    NG_SIMD_INLINE void fill(const Stored& stored) {
      depth = stored.depth;
      int k = 0;
      for (; k + kDecodeWidth <= depth; k += kDecodeWidth) fill_step<kDecodeWidth>(stored, k);
      if (k < depth) fill_step<kDepthMultiple>(stored, k);
      for (int part = 0; kFormat.zero_point && stored.has_zeros && part < depth / kLanes; ++part) {
        for (int row = 0; row < kTileCols; ++row)
          values[part][row] -= stored.scaled_zeros[part * kLanes / kScaleStep * kTileCols + row];
      }
      if (!stored.lacks_factor) return;
      for (int part = 0; part < depth / kLanes; ++part) {
        for (Vector& vector : values[part]) vector *= kFactor;
      }
    }

    template <int Width>
    NG_SIMD_INLINE void fill_step(const Stored& stored, int k) {
      NG_UNROLL for (int row = 0; row < kTileCols; ++row) {
        Vector decoded[Width / kLanes];
        stored.template read<Width>(row, k, decoded);
        NG_UNROLL for (int part = 0; part < Width / kLanes; ++part) values[k / kLanes + part][row] =
            decoded[part];
      }
    }

    template <int Width>
    NG_SIMD_INLINE void read(int row, int k, Vector* vectors) const {
      static_assert(Width == kLanes);
      *vectors = values[static_cast<unsigned>(k) / kLanes][row];
    }
  };

  template <int Rows, int Width, class Chunk>
  NG_SIMD_INLINE static void step(const float* const* input, const Chunk& weights, int k,
                                  Vector (&sums)[Rows][kTileCols]) {
    constexpr int kParts = Width / kLanes;
    Vector inputs[Rows][kParts];
    NG_UNROLL for (int m = 0; m < Rows; ++m) {
      NG_UNROLL for (int part = 0; part < kParts; ++part) inputs[m][part] =
          Simd::load(input[m] + k + part * kLanes);
    }
    NG_UNROLL for (int n = 0; n < kTileCols; ++n) {
      Vector decoded[kParts];
      weights.template read<Width>(n, k, decoded);
      NG_UNROLL for (int part = 0; part < kParts; ++part) {
        NG_UNROLL for (int m = 0; m < Rows; ++m) {
          sums[m][n] = Simd::multiply_add(inputs[m][part], decoded[part], sums[m][n]);
        }
      }
    }
  }

  template <int Rows>
  NG_SIMD_INLINE static void sum_chunk(const float* const* input, const Stored& weights,
                                       Vector (&sums)[Rows][kTileCols]) {
    int k = 0;
    for (; k + kDecodeWidth <= weights.depth; k += kDecodeWidth)
      step<Rows, kDecodeWidth>(input, weights, k, sums);
    if (k < weights.depth) step<Rows, kDepthMultiple>(input, weights, k, sums);
  }

  template <int Rows>
  NG_SIMD_INLINE static void sum_chunk(const float* const* input, const Panel& weights,
                                       Vector (&sums)[Rows][kTileCols]) {
    for (int k = 0; k < weights.depth; k += kLanes) step<Rows, kLanes>(input, weights, k, sums);
  }

  // Adds one chunk's share to the tile of outputs at (m, n), which has at most `Rows` rows.
  template <int Rows, class Chunk>
  NG_SIMD static void add_rows(const GemmTask& task, const Chunk& weights, int m, int n, int64_t k) {
    if constexpr (Rows > 1) {
      if (task.rows - m < Rows) return add_rows<Rows - 1>(task, weights, m, n, k);
    }
    const float* input[Rows];
    Vector sums[Rows][kTileCols];
    NG_UNROLL for (int row = 0; row < Rows; ++row) {
      const int64_t source_row = task.input_rows == nullptr ? m + row : task.input_rows[m + row];
      input[row] = task.input + source_row * task.weights->cols + k;
      NG_UNROLL for (int col = 0; col < kTileCols; ++col) sums[row][col] = Vector{};
    }
    sum_chunk<Rows>(input, weights, sums);
    NG_UNROLL for (int row = 0; row < Rows; ++row) {
      Simd::add_totals(sums[row], task.out + (m + row) * task.out_stride + n);
    }
  }
};

template <class Simd, size_t Row = 0>
constexpr Kernels kernels_for(Kernels kernels = {}) {
  kernels[Row] = GemmKernel<Simd, kFormats[Row].format>::run;
  if constexpr (Row + 1 < kFormats.size()) return kernels_for<Simd, Row + 1>(kernels);
  return kernels;
}

}  // namespace ng::cpu
// NOLINTEND(modernize-avoid-c-arrays)
