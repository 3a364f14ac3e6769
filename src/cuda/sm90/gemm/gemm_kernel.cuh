// Dense, grouped and masked products, and the gated first half of a masked layer. The kernel is persistent: a
// block takes tile after tile, and waits for no block outside its cluster.
//
// Only the helper warps make the dependency wait, before their first load. The math warps' stores follow from
// those.
#pragma once

#include "cuda/sm90/gemm/hand_off.cuh"
#include "cuda/sm90/gemm/loaders.cuh"
#include "cuda/sm90/gemm/scheduler.cuh"
#include "cuda/sm90/gemm/setup.cuh"
#include "cuda/sm90/gemm/split.cuh"
#include "cuda/sm90/gemm/store_output.cuh"
#include "cuda/sm90/tiles/store_hidden.cuh"

namespace ng::sm90 {

enum GemmWarp { kGemmOperandWarp = kMathWarps, kGemmScaleWarp, kGemmOutputWarp, kGemmScheduleWarp };

__device__ __forceinline__ SharedStage shared_stage(const GemmParams& params) {
  const GemmSchedule& schedule = params.schedule;
  return {params.layout.stages, schedule.k_range(blockIdx.x).part * schedule.pair, schedule.pair};
}

template <class Tiles, Role kRole, class AnyStage>
__device__ __forceinline__ void compute_tiles(const GemmParams& params, int math_warp, AnyStage stage) {
  GemmControl& shared = gemm_control();
  gpu::Cursor factor_slot, output_turn;
  const int k_blocks = params.schedule.k_range(blockIdx.x).blocks;
  for_each_tile([&](const GemmWork& job) NG_INLINE {
    const TileShape shape{
        .rows = gpu::uniform(job.rows),
        .k_blocks = k_blocks,
        .token_scales = params.tokens.scales_last ? TokenScaling::kOnes : TokenScaling::kByBlock,
        .block_end = kScaleBlock - params.gating.channels % kScaleBlock};
    Tiles::run(shape, math_warp, stage, [&](auto& tile) NG_INLINE {
      // Worked out again, since the widest main loop has no register to keep them in.
      const GemmWork work = uniform_copy(job);
      const int warp = gpu::warp_index();
      constexpr bool kMayHandOff = kCanHandOff<std::remove_reference_t<decltype(tile)>>;
      const bool gated = kRole == Role::kMixed && params.gated;
      const bool borrows = gated ? hidden_needs_stage(tile) : kMayHandOff && is_handed_off(params, work);
      if (!borrows) leave_stage(tile, stage);
      if constexpr (kRole != Role::kMixed) {
        if (params.schedule.split.value > 1 && !add_up_parts(params, tile.sums, warp)) return;
      }
      if (params.has_factors) {
        shared.factor_ring.wait_full(factor_slot);
        const Factors& factors = factors_at(params, factor_slot);
        if (kRole == Role::kFull && params.factors_by_token) {
          const float scale = factors.weight_scales[0];
          tile.transform([&](float sum, int, int token) {
            return fmaf(sum, scale * factors.token_scales[token], 0.0F);
          });
        } else {
          tile.transform([&](float sum, int row, int token) {
            return fmaf(sum, factors.weight_scales[row] * factors.token_scales[token], factors.bias[row]);
          });
        }
      }
      if constexpr (kRole == Role::kMixed) {
        if (gated) {
          const int first_row = work.token_group * params.schedule.rows + work.first_row;
          store_hidden({params.gating, params.hidden, first_row, work.rows, work.column}, tile, stage);
          if (borrows) leave_stage(tile, stage);
          return;
        }
      }
      if constexpr (kMayHandOff) {
        shared.output_ring.wait_empty(output_turn);
        if (borrows) {
          hand_off(params, tile, warp, stage, output_turn);
          return stage.advance();
        }
      }
      store_output(params, work, tile, warp);
    });
    if (params.has_factors) {
      shared.factor_ring.release(factor_slot);
      factor_slot.advance(kFactorSlots);
    }
  });
}

template <class Tiles, Role kRole>
__global__ void __launch_bounds__(kBlockThreads, kRole == Role::kSlim ? 2 : 1)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  const int warp = gpu::warp_index();
  if (warp < kMathWarps) {
    set_up(params, warp);
    wait_for_setup(params);
    ptx::setmaxnreg_inc<kRole == Role::kSlim ? 104 : 232>();
    if (params.prefetch > 0) prefetch_weights<Tiles>(params);
    if constexpr (kRole == Role::kFull) {
      compute_tiles<Tiles, kRole>(params, warp, shared_stage(params));
    } else {
      compute_tiles<Tiles, kRole>(params, warp, Stage(params.layout.stages));
    }
    ptx::cp_async_bulk_wait_read();
    return;
  }
  ptx::setmaxnreg_dec<kRole == Role::kSlim ? 32 : 40>();
  if (warp == kGemmOperandWarp) {
    feed_operands<Tiles, kRole>(params);
  } else if (warp == kGemmScaleWarp) {
    feed_scales<Tiles, kRole>(params);
  } else if (warp == kGemmScheduleWarp) {
    schedule_tiles<Tiles>(params);
  } else {
    prefetch_maps(params);
    if (params.handover == kAtStart) ptx::griddepcontrol_launch_dependents();
    wait_for_setup(params);
    if (kRole == Role::kFull && params.out_is_aligned && ptx::elect_sync())
      ptx::prefetch_tensormap(&params.warp_out_map);
    if (kRole != Role::kSlim && params.hands_off) send_tiles<Tiles::kColumns>(params, shared_stage(params));
  }
}

}  // namespace ng::sm90
