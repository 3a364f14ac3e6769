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

// A weight-only kernel for int4 or e4m3 takes groups of any size, and a format whose scales are single bytes
// has these as constants.
template <class Traits>
struct ScaleBytes {
  static constexpr FormatInfo kInfo = info_of(Traits::kFormat);
  static constexpr bool kAnyGroups = Traits::kMma != MmaType::kE4m3 && kInfo.decoder != Decoder::kE2m1;
  static constexpr bool kConstant = !kAnyGroups && !kInfo.scale_dtypes.has(NG_FLOAT32);
  int in_k_tile;

  __device__ __forceinline__ static int group_shift(const gpu::Gemm& gemm) {
    return kAnyGroups ? gemm.group_shift : std::countr_zero(static_cast<unsigned>(Traits::kGroupK));
  }
  __device__ __forceinline__ static int scales_in_k_tile(const gpu::Gemm& gemm) {
    return kTileK >> group_shift(gemm);
  }

  __device__ __forceinline__ explicit ScaleBytes(int bytes)
      : in_k_tile(kConstant ? Traits::kScalesInKTile : bytes) {}

  __device__ __forceinline__ int span() const { return scale_span(in_k_tile); }
};

// Where rows share their scales, only the first of each sixteen gets them.
__device__ __forceinline__ int rows_in_slot(const gpu::ScaleTable& table) {
  return table.row_shift == 0 ? 1 : kUnitRows;
}

// The producer's side, for one tile.
template <class Config>
class GroupScaleCopier {
 public:
  __device__ __forceinline__ GroupScaleCopier(const gpu::Gemm& gemm, const ScaleSpan& span)
      : GroupScaleCopier(gemm, gemm.weight_scales, span) {}

  // `table` is the GEMM's scales, or its zero points.
  __device__ __forceinline__ GroupScaleCopier(const gpu::Gemm& gemm, const gpu::ScaleTable& table,
                                              const ScaleSpan& span)
      : gemm_(gemm), table_(table), rows_(span.weight_rows) {
    const int first = span.first_k_tile * Bytes::scales_in_k_tile(gemm);
    start_ = table.address(rows_.group, 0, first);
    left_ = (((gemm.k - 1) >> Bytes::group_shift(gemm)) + 1 - first) << table.shift;
  }

  __device__ __forceinline__ void copy_batch(uint32_t to, const StageLayout& layout) {
    copy_batch(to, layout.scale_pitch);
  }

  // Row r goes to `to` - (r + 1) x pitch. Zeros follow a row's last scale.
  __device__ __forceinline__ void copy_batch(uint32_t to, int pitch) {
    const Bytes bytes(Bytes::scales_in_k_tile(gemm_) << table_.shift);
    if (table_.has_plain_rows) {
      copy_pieces(to, pitch, min(bytes.span(), (left_ + bytes.in_k_tile - 1) & -bytes.in_k_tile));
    } else {
      copy_elements(to, pitch, bytes.span());
    }
    // A span of two batches is copied for both.
    used_ = (used_ + kScaleBatch * bytes.in_k_tile) & (bytes.span() - 1);
    if (used_ != 0) return;
    left_ -= bytes.span();
    start_ += bytes.span() * table_.k_stride;
  }

 private:
  using Bytes = ScaleBytes<Config>;

  // This warp's instructions delay the consumers'. A lane's rows are 16 or 32 apart, and so have one skew.
  // Past the last row it repeats its last.
  __device__ __forceinline__ void copy_pieces(uint32_t to, int pitch, int wanted) const {
    constexpr int kRun = Config::kTileN / 2;
    const auto offsets = static_cast<int>(reinterpret_cast<uintptr_t>(start_) | table_.row_bytes) | 16;
    const int reach = wanted + 16 - (offsets & -offsets);  // at the largest skew
    // Neighbouring lanes take neighbouring pieces, which L2 serves together.
    const int lane_shift = reach > 16 ? 1 : 0, apart = gpu::kLanes >> lane_shift;
    const int count = table_.row_shift == 0 ? kRun / gpu::kLanes << lane_shift : 1, live = min(wanted, left_);
    const int stride = apart * rows_.step * table_.row_bytes;
#pragma unroll 1
    for (int pieces = 0; pieces < reach; pieces += 32) {
#pragma unroll 1
      for (int run = 0; run < 2; ++run) {
        const int lane = lane_index();
        const int own = (lane >> lane_shift) * rows_in_slot(table_),
                  piece = pieces + (lane & lane_shift) * 16;
        int row = min((run == 0 ? rows_.first[0] : rows_.first[1]) + own * rows_.step, rows_.last);
        const uint8_t* from = start_ + int64_t{row >> table_.row_shift} * table_.row_bytes;
        const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % 16);
        const int bytes = __vimin_s32_relu(skew + live - piece, 16);
        from += piece - skew;
        uint32_t slot = to - (run * kRun + own + 1) * pitch + piece;
#pragma unroll 1
        for (int i = 0; i < count; ++i, slot -= apart * pitch) {
          if (own < kRun && piece < reach) ptx::cp_async_16_alone(slot, from, bytes);
          row += apart * rows_.step;
          if (row <= rows_.last) from += stride;
        }
      }
    }
  }

  // With no skew.
  __device__ __forceinline__ void copy_elements(uint32_t to, int pitch, int span) const {
#pragma unroll 1
    for (int at = 0; at < span; at += 1 << table_.shift) {
#pragma unroll 1
      for (int row = lane_index(); row < Config::kTileN; row += gpu::kLanes) {
        const uint8_t* from = start_ +
                              (rows_.at(row) >> table_.row_shift) * (table_.row_stride << table_.shift) +
                              (at < left_ ? at * table_.k_stride : 0);
        const uint32_t own = to - (row + 1) * pitch + at;
        auto* narrow = static_cast<uint8_t*>(__cvta_shared_to_generic(own));
        if (table_.shift == 2) {
          ptx::cp_async_4(own, from, at < left_ ? 4 : 0);
        } else if (table_.shift == 0) {
          *narrow = at < left_ ? *from : 0;
        } else {
          *reinterpret_cast<uint16_t*>(narrow) = at < left_ ? *reinterpret_cast<const uint16_t*>(from) : 0;
        }
      }
    }
    __threadfence_block();  // the batch's arrival covers only cp.async
  }

  const gpu::Gemm& gemm_;
  const gpu::ScaleTable& table_;
  const WeightRows& rows_;
  const uint8_t* start_;  // of the span, in row 0
  int left_;              // bytes of a row from there on
  int used_ = 0;          // of the span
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

// The consumers' side, for a thread's rows of a swap-AB tile. Thread t of a quad reads the tth of four scales
// along K, or of the two that a K tile has; in a weight-only tile, that of the tth 32 weights.
struct RowScales {
  uint32_t offsets[2];  // of each half's two rows, in 16 bits: the largest loops have no more registers
  int in_k_tile;        // bytes; 0 if there is no such table
  ng_format dtype;

  __device__ __forceinline__ bool exist() const { return in_k_tile != 0; }

  template <class Config, bool kZeroPoints = false>
  __device__ __forceinline__ static RowScales of(const gpu::Gemm& gemm, int group, int n_tile,
                                                 int first_k_tile, const StageLayout& layout, int warp) {
    using Bytes = ScaleBytes<Config>;
    if constexpr (kZeroPoints ? !Config::kWeightOnly || !Bytes::kInfo.zero_point : !Config::kGroupScaled)
      return {};
    const gpu::ScaleTable& table = kZeroPoints ? gemm.zeros : gemm.weight_scales;
    if (Bytes::kAnyGroups && table.data == nullptr) return {};
    const auto rows = WeightRows::of<Config>(gemm, group, n_tile);
    const int count = Bytes::scales_in_k_tile(gemm);
    const auto start =
        static_cast<int>(reinterpret_cast<uintptr_t>(table.address(group, 0, first_k_tile * count)));
    const int lane = lane_index(), mask = table.has_plain_rows ? 15 : 0;
    const int own = Config::kWeightOnly ? lane % 4 * count / 4 : lane % (Config::kScalesInKTile == 2 ? 2 : 4);
    const int pitch = kZeroPoints ? layout.zero_pitch : layout.scale_pitch;
    const int first = (own << table.shift) - (kZeroPoints ? Config::kTileN * layout.scale_pitch : 0);
    RowScales result{.in_k_tile = count << table.shift, .dtype = table.dtype};
#pragma unroll
    for (int i = 0; i < Config::kTileN / kHalfN * 2; ++i) {
      constexpr bool kMayShare = info_of(Config::kFormat).block_n[1] != 0;
      const int row = (16 * warp + i % 2 * 8 + lane / 4) & -(kMayShare ? rows_in_slot(table) : 1);
      const unsigned source = rows.first[i / 2] + row * rows.step;
      const unsigned skew =
          (start + (kMayShare ? source >> table.row_shift : source) * table.row_bytes) & mask;
      const int offset = static_cast<int>(skew) + first - (i / 2 * kHalfN + row + 1) * pitch;
      result.offsets[i / 2] = i % 2 == 0 ? offset : __byte_perm(result.offsets[i / 2], offset, 0x5410);
    }
    return result;
  }

  template <class Traits>
  __device__ __forceinline__ const uint8_t* address(int half, int row, const KTileScales& scales) const {
    const ScaleBytes<Traits> bytes(in_k_tile);
    int offset;  // volatile, or the unpacking would be hoisted
    asm volatile("prmt.b32 %0, %1, 0, %2;"
                 : "=r"(offset)
                 : "r"(offsets[half]), "r"(row == 0 ? 0x9910 : 0xBB32));
    return reinterpret_cast<const uint8_t*>(scales.batch) +
           (scales.k_tile * bytes.in_k_tile & (bytes.span() - 1)) + offset;
  }

  template <class Traits>
  __device__ __forceinline__ float2 load(int half, const KTileScales& scales) const {
    return {gpu::load_shared_scale<Traits::kFormat>(address<Traits>(half, 0, scales), dtype),
            gpu::load_shared_scale<Traits::kFormat>(address<Traits>(half, 1, scales), dtype)};
  }
};

}  // namespace ng::sm90
