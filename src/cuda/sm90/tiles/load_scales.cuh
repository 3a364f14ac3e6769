// The scales that promotion uses. One warp copies them, a batch of four blocks of K at a time, well ahead of
// the weights: they come in small pieces, and the slowest of those is very late.
#pragma once

#include "cuda/parts/scale_table.hpp"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/tiles/stages.cuh"

namespace ng::sm90 {

// An operand whose scales are applied after the last block of K leaves these ones in place.
__device__ __forceinline__ void fill_scales_with_ones(const StageLayout& layout) {
#pragma unroll 1
  for (int at = layout.first_scales + 16 * threadIdx.x; at < layout.end; at += 16 * blockDim.x)
    *reinterpret_cast<float4*>(shared_memory + at) = {1.0F, 1.0F, 1.0F, 1.0F};
}

// The weight rows of a tile: two runs, which are gate and up, or else follow each other.
struct WeightRows {
  int group;
  int first[2];
  int run;   // rows in each
  int last;  // of the group

  __device__ __forceinline__ int at(int row) const {
    return min(row < run ? first[0] + row : first[1] + (row - run), last);
  }
};

// L2 fetches 256 bytes of a row at once, for two or four stages. Amid other traffic an evict-first line is
// gone within a microsecond, and the later stages would fetch it again.
template <class Tiles>
__device__ __forceinline__ ptx::L2Policy weight_policy(bool must_last) {
  return must_last || Tiles::kRowBytes < kScaleBlock ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
}

// For each of `rows`, the four scales along K from `first` on, of the `count` that exist; with kZeroes,
// zeros after those.
// source_row(row) is its row in the table; for consecutive rows, `source_row` is the first.
template <int kPitch = 16, bool kZeroes = false, class SourceRow>
__device__ __forceinline__ void copy_scales(uint32_t to, int rows, const gpu::ScaleTable& table, int group,
                                            int first, int count, SourceRow source_row) {
  const auto row_in_table = [&](int row) {
    if constexpr (std::is_integral_v<SourceRow>) {
      return source_row + row;
    } else {
      return source_row(row);
    }
  };
  // Each lane copies kVector scales of a row.
  const auto copy = [&]<int kVector>(void (*cp_async)(uint32_t, const void*, int)) {
    const int lanes = count - first <= kVector && !kZeroes ? 1 : kScaleBatch / kVector;  // to a row
    const int k = (lane_index() & (lanes - 1)) * kVector;
    const float* column = table.at(group, 0, first + k < count ? first + k : 0);
    const int bytes = 4 * max(0, min(count - first - k, kVector));
    const int step = lanes == 1 ? gpu::kLanes : gpu::kLanes * kVector / kScaleBatch;
    if constexpr (std::is_integral_v<SourceRow>) {
      // This warp's instructions delay a math warp's, so the usual case has few.
      if (table.row_shift == 0) {
        const int first_row = lane_index() * step / gpu::kLanes;
        const float* source = column + (source_row + first_row) * table.row_stride;
        const uint32_t end = to + kPitch * rows;
#pragma unroll 2
        for (uint32_t at = to + kPitch * first_row + 4 * k; at < end;
             at += kPitch * step, source += step * table.row_stride)
          cp_async(at, source, bytes);
        return;
      }
    }
#pragma unroll 2
    for (int row = lane_index() * step / gpu::kLanes; row < rows; row += step)
      cp_async(to + kPitch * row + 4 * k, column + (row_in_table(row) >> table.row_shift) * table.row_stride,
               bytes);
  };
  if (table.vector == 4 && first % 4 == 0) {
    copy.template operator()<4>(ptx::cp_async_16);
  } else if (table.vector >= 2 && first % 2 == 0) {
    copy.template operator()<2>(ptx::cp_async_8);
  } else {
    copy.template operator()<1>(ptx::cp_async_4);
  }
}

// kGroup: the weights that share a scale along K, of which there are `k`.
template <int kGroup>
__device__ __forceinline__ void copy_weight_scales(uint32_t to, const StageLayout& layout,
                                                   const gpu::ScaleTable& table, const WeightRows& rows,
                                                   int first_block, int k) {
  constexpr int kGroups = kScaleBlock / kGroup;
  const int units = 2 * rows.run >> layout.unit_shift;
#pragma unroll 1
  for (int part = 0; part < kGroups; ++part) {
    copy_scales<-16, kGroups == 2>(to - 16 * (1 + part * units), units, table, rows.group,
                                   first_block * kGroups + part * kScaleBatch, ceil_div(k, kGroup),
                                   [&](int unit) { return rows.at(unit << layout.unit_shift); });
  }
}

// Calls copy(the shared address of a batch's first token scale, its first block of K) for each of a tile's
// batches.
template <class Copy>
__device__ __forceinline__ void load_scales(const StageLayout& layout, gpu::Cursor& batch, int k_blocks,
                                            Copy copy) {
  auto& ring = pipeline().scales;
#pragma unroll 1
  for (int block = 0; block < k_blocks; block += kScaleBatch) {
    ring.wait_empty(batch);
    copy(ptx::shared_address(shared_memory) + layout.first_token_scale + batch.slot * layout.batch_bytes,
         block);
    ptx::cp_async_mbarrier_arrive(&ring.full[batch.slot]);
    batch.advance(kScaleSlots);
  }
}

}  // namespace ng::sm90
