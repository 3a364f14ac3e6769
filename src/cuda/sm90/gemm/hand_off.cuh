// The epilogue of a full tile that another follows. An SM takes as long to send out such a tile as to
// multiply two blocks of K, so the math warps leave it in shared memory and a helper warp sends it. The spare
// chunks hold its last 64 columns, and its last stage, which the helper then releases, the others.
#pragma once

#include "cuda/sm90/gemm/store_output.cuh"

namespace ng::sm90 {

template <class Tile>
inline constexpr bool kCanHandOff = false;
template <int kColumns>
inline constexpr bool kCanHandOff<FullTile<kColumns, kFullRows>> = true;

// A slice is one chunk of each math warp.
inline constexpr int kSliceColumns = kChunkRowBytes / 2;
inline constexpr int kSliceBytes = kMathWarps * kChunkBytes;

template <int kColumns>
inline constexpr int kSlicesInStage = ceil_div(kColumns, kSliceColumns) - 1;

__device__ __forceinline__ bool is_handed_off(const GemmParams& params, const GemmWork& work) {
  return params.hands_off && work.rows >= kFullRows && !work.last;
}

// `turn` is the math warp's place in the output ring, whose slot must be empty.
template <int kColumns>
__device__ __forceinline__ void hand_off(const GemmParams& params, const FullTile<kColumns>& tile, int warp,
                                         const Stage& stage, gpu::Cursor& turn) {
  constexpr int kSlices = kSlicesInStage<kColumns>;
  static_assert(kSlices * kSliceBytes <= (kColumns + kFullRows) * kScaleBlock);
  ptx::cp_async_bulk_wait_read();
  __syncwarp();
  with_half_format(params.out.format, [&](auto format) {
    write_chunk(ptx::shared_address(spare_chunk(warp)), tile, kColumns - kSliceColumns, format());
    sync_math_threads();  // the other warps have finished with the stage too
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      write_chunk(stage.address() + slice * kSliceBytes + warp * kChunkBytes, tile, slice * kSliceColumns,
                  format());
  });
  ptx::fence_proxy_async();
  gpu::warp_arrive(&gemm_control().output_ring.full[0]);
  turn.advance(1);
}

template <int kColumns>
__device__ __forceinline__ void send_tiles(const GemmParams& params, SharedStage stage) {
  GemmControl& shared = gemm_control();
  gpu::Cursor turn;
  stage.slot = -1;
  for_each_tile([&](const GemmWork& job) {
    const GemmWork work = uniform_copy(job);
    stage.skip(params.schedule.k_blocks);  // to the tile's last
    if (!is_handed_off(params, work)) return;
    const auto send = [&](int column, uint32_t slice) {
      ptx::cp_async_bulk_tensor_store(&params.tile_out_map, (work.column * kColumns + column) * 2,
                                      work.first_row, work.token_group, slice);
    };
    shared.output_ring.wait_full(turn);
    if (ptx::elect_sync()) {
#pragma unroll
      for (int slice = 0; slice < kSlicesInStage<kColumns>; ++slice)
        send(slice * kSliceColumns, stage.address() + slice * kSliceBytes);
      ptx::cp_async_bulk_commit_group();
    }
    ptx::cp_async_bulk_wait_read();
    stage.release<kMathWarps>(stage);
    // Loads queue behind stores, so the last slice lets them catch up, for about a quarter of the next tile.
    constexpr int kQuarterBlockNs = 160, kMostBlocks = 16;
    __nanosleep(kQuarterBlockNs * min(params.schedule.k_blocks, kMostBlocks));
    if (ptx::elect_sync()) {
      send(kColumns - kSliceColumns, ptx::shared_address(spare_chunk(0)));
      ptx::cp_async_bulk_commit_group();
    }
    ptx::cp_async_bulk_wait_read();
    shared.output_ring.release(turn);
    turn.advance(1);
  });
}

}  // namespace ng::sm90
