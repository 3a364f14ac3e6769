// The scales of group-scaled weights. They reach shared memory as they are stored, and the consumers convert
// them. A row's scales may start at any byte, while cp.async needs alignment: so a batch holds the aligned
// 16-byte pieces around each row's span, which starts there after a skew.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/sm90/pipeline/operands.cuh"

namespace ng::sm90 {

// The scales that one tile needs.
struct ScaleSpan {
  WeightRows weight_rows;
  int token_group, rows;
  int first_k_tile, k_tiles;  // where the CTA starts, and how many the GEMM has
};

template <class Traits>
struct ScaleBytes {
  int in_k_tile;

  // A format with one dtype of scale has these as constants.
  static constexpr bool kOnlyE8m0 = !info_of(Traits::kFormat).scale_dtypes.has(NG_FLOAT32);
  __device__ __forceinline__ explicit ScaleBytes(int shift)
      : in_k_tile(Traits::kScalesInKTile << (kOnlyE8m0 ? 0 : shift)) {}

  __device__ __forceinline__ int span() const { return scale_span(in_k_tile); }
};

// The producer's side, for one tile.
template <class Config>
class GroupScaleCopier {
 public:
  __device__ __forceinline__ GroupScaleCopier(const gpu::Gemm& gemm, const ScaleSpan& span)
      : table_(gemm.weight_scales),
        rows_(span.weight_rows),
        start_(table_.address(rows_.group, 0, span.first_k_tile * Config::kScalesInKTile)),
        left_((gemm.k / Config::kGroupK - span.first_k_tile * Config::kScalesInKTile) << table_.shift) {}

  // Row r goes to `to` - (r + 1) x pitch. Zeros follow a row's last scale.
  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    const int pitch = layout.scale_pitch;
    const ScaleBytes<Config> bytes(table_.shift);
    if (table_.has_contiguous_rows()) {
      copy_pieces(to, pitch, min(bytes.span(), (left_ + bytes.in_k_tile - 1) & -bytes.in_k_tile));
    } else {
      copy_elements(to, pitch, bytes.span());
    }
    // A span of two batches is copied for both.
    second_ = !second_ && bytes.span() > kScaleBatch * bytes.in_k_tile;
    if (second_) return;
    left_ -= bytes.span();
    start_ += bytes.span() * table_.k_stride;
  }

 private:
  __device__ __forceinline__ const uint8_t* row_start(int row) const {
    return start_ + (rows_.at(row) >> table_.row_shift) * (table_.row_stride << table_.shift);
  }

  __device__ __forceinline__ void copy_pieces(uint32_t to, int pitch, int wanted) const {
    const auto offsets =
        static_cast<int>(reinterpret_cast<uintptr_t>(start_) | table_.row_stride << table_.shift) | 16;
    const int reach = wanted + 16 - (offsets & -offsets);  // at the largest skew
    // Neighbouring lanes take neighbouring pieces, which L2 serves together.
    const int lane_shift = reach > 16 ? 1 : 0, live = min(wanted, left_);
#pragma unroll 1
    for (int piece = (lane_index() & lane_shift) * 16; piece < reach; piece += 32) {
#pragma unroll 2
      for (int row = lane_index() >> lane_shift; row < Config::kTileN; row += gpu::kLanes >> lane_shift) {
        const uint8_t* from = row_start(row);
        const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % 16);
        ptx::cp_async_16_alone(to - (row + 1) * pitch + piece, from + (piece - skew),
                               __vimin_s32_relu(skew + live - piece, 16));
      }
    }
  }

  // With no skew.
  __device__ __forceinline__ void copy_elements(uint32_t to, int pitch, int span) const {
#pragma unroll 1
    for (int at = 0; at < span; at += 1 << table_.shift) {
#pragma unroll 1
      for (int row = lane_index(); row < Config::kTileN; row += gpu::kLanes) {
        const uint8_t* from = row_start(row) + (at < left_ ? at * table_.k_stride : 0);
        const uint32_t own = to - (row + 1) * pitch + at;
        auto* narrow = static_cast<uint8_t*>(__cvta_shared_to_generic(own));
        if (table_.dtype == NG_FLOAT32) {
          ptx::cp_async_4(own, from, at < left_ ? 4 : 0);
        } else if (table_.dtype == NG_E8M0) {
          *narrow = at < left_ ? *from : 0;
        } else {
          *reinterpret_cast<uint16_t*>(narrow) = at < left_ ? *reinterpret_cast<const uint16_t*>(from) : 0;
        }
      }
    }
    __threadfence_block();  // the batch's arrival covers only cp.async
  }

  const gpu::ScaleTable& table_;
  const WeightRows& rows_;
  const uint8_t* start_;  // of the span, in row 0
  int left_;              // bytes of a row from there on
  bool second_ = false;
};

// The scales of one K tile.
struct KTileScales {
  const float* batch;  // the first token's first
  unsigned k_tile;     // among those that the CTA has of the tile

  __device__ __forceinline__ float token(int index) const {
    return (batch + k_tile % kScaleBatch)[kScaleBatch * index];
  }
  // Of weights that are not group-scaled.
  __device__ __forceinline__ float weights(int unit) const { return token(-1 - unit); }

  // Of a swap-AB warp's sixteen weight rows in one half, where they share it.
  __device__ __forceinline__ float2 warp_rows(int half, int warp) const {
    const float scale = weights(half * kConsumerWarps + warp);
    return {scale, scale};
  }
};

// The consumers' side. Thread t of a quad reads the scales of group t, in its rows of a swap-AB tile.
struct RowScales {
  uint32_t offsets[2];  // of each half's two rows, in 16 bits: the largest loops have no more registers
  int shift;
  ng_format dtype;

  template <class Config>
  __device__ __forceinline__ static RowScales of(const gpu::Gemm& gemm, int group, int n_tile,
                                                 int first_k_tile, const StageLayout& layout, int warp) {
    if constexpr (!Config::kGroupScaled) return {};
    const gpu::ScaleTable& table = gemm.weight_scales;
    const auto rows = WeightRows::of<Config>(gemm, group, n_tile);
    const auto start = static_cast<int>(
        reinterpret_cast<uintptr_t>(table.address(group, 0, first_k_tile * Config::kScalesInKTile)));
    const int stride = static_cast<int>(table.row_stride) << table.shift,
              mask = table.has_contiguous_rows() ? 15 : 0;
    RowScales result{.shift = table.shift, .dtype = table.dtype};
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Config::kTileN / kHalfN * 2; ++i) {
      const int in_half = 16 * warp + i % 2 * 8 + lane / 4, row = i / 2 * kHalfN + in_half;
      const unsigned skew =
          (start + static_cast<unsigned>(rows.in_run(i / 2, in_half) >> table.row_shift) * stride) & mask;
      const int offset = static_cast<int>(skew) + (lane % Config::kScalesInKTile << table.shift) -
                         (row + 1) * layout.scale_pitch;
      result.offsets[i / 2] = i % 2 == 0 ? offset : __byte_perm(result.offsets[i / 2], offset, 0x5410);
    }
    return result;
  }

  template <class Traits>
  __device__ __forceinline__ const uint8_t* address(int half, int row, const KTileScales& scales) const {
    const ScaleBytes<Traits> bytes(shift);
    int offset;  // volatile, or the unpacking would be hoisted
    asm volatile("prmt.b32 %0, %1, 0, %2;"
                 : "=r"(offset)
                 : "r"(offsets[half]), "r"(row == 0 ? 0x9910 : 0xBB32));
    return reinterpret_cast<const uint8_t*>(scales.batch) +
           (scales.k_tile * bytes.in_k_tile & (bytes.span() - 1)) + offset;
  }

  // Those of kHalves halves from `first` on.
  template <class Traits, int kHalves>
  __device__ __forceinline__ void load(float2* of_half, int first, const KTileScales& scales) const {
    const auto load_all = [&](ng_format known) {
#pragma unroll
      for (int half = first; half < first + kHalves; ++half)
        of_half[half] = {gpu::load_scale(address<Traits>(half, 0, scales), known),
                         gpu::load_scale(address<Traits>(half, 1, scales), known)};
    };
    gpu::with_scale_dtype<Traits::kFormat>(dtype, load_all);
  }
};

}  // namespace ng::sm90
