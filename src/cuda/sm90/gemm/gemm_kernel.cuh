// Dense, grouped and masked products, and the gated first half of a masked layer. The kernel is persistent: a
// block takes tile after tile, and waits for no block outside its cluster.
//
// Only the helper warps make the dependency wait, before their first load. The math warps' stores follow from
// those.
#pragma once

#include "cuda/sm90/gemm/loaders.cuh"
#include "cuda/sm90/gemm/scheduler.cuh"
#include "cuda/sm90/gemm/split.cuh"
#include "cuda/sm90/gemm/store_output.cuh"
#include "cuda/sm90/tiles/store_hidden.cuh"

namespace ng::sm90 {

// What an instance is built to do besides its family of tiles.
enum class Role {
  kSlim,   // share K over a cluster, and leave half of an SM to the stream's next kernel
  kFull,   // share K over a cluster, and weights over a pair
  kMixed,  // be gated
};

enum GemmWarp { kGemmOperandWarp = kMathWarps, kGemmScaleWarp, kGemmFactorWarp, kGemmScheduleWarp };

template <class Tiles, Role kRole, class AnyStage>
__device__ __forceinline__ void compute_tiles(const GemmParams& params, int warp, AnyStage stage) {
  GemmControl& shared = gemm_control();
  gpu::Cursor factor_slot;
  const int k_blocks = params.schedule.k_range(blockIdx.x).blocks;
  for_each_tile([&](const GemmWork& job) NG_INLINE {
    const TileShape shape{
        .rows = gpu::uniform(job.rows),
        .k_blocks = k_blocks,
        .token_scales = params.tokens.scales_last ? TokenScaling::kOnes : TokenScaling::kByBlock,
        .block_end = kScaleBlock - params.gating.channels % kScaleBlock};
    Tiles::run(shape, warp, stage, [&](auto& tile) NG_INLINE {
      const GemmWork work = uniform_copy(job);
      const bool gated = kRole == Role::kMixed && params.gated;
      const auto leave_stage = [&] {
        if (!tile.kKeepsStage) return;
        stage.release();
        stage.advance();
      };
      if (!gated) leave_stage();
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
          return leave_stage();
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
  const GemmSchedule& schedule = params.schedule;
  const int warp = gpu::warp_index();
  const bool paired = kRole == Role::kFull && schedule.pair > 1;
  if (params.handover == kAtStart) ptx::griddepcontrol_launch_dependents();
  if (warp == kGemmOperandWarp && ptx::elect_sync()) {
    for (int i = 0; i < params.weight_boxes.count; ++i) ptx::prefetch_tensormap(&params.weight_boxes.maps[i]);
    for (int i = 0; i < params.token_boxes.count; ++i) ptx::prefetch_tensormap(&params.token_boxes.maps[i]);
  }
  if (ptx::elect_sync()) {
    GemmControl& shared = gemm_control();
    shared.stages_loaded = 0;
    pipeline().init(warp, 1, kMathWarps * schedule.pair);
    shared.job_ring.init(warp, 1,
                         kMathWarps + 1 + (Tiles::kReadsScales ? 1 : 0) + (params.has_factors ? 1 : 0));
    shared.factor_ring.init(warp, gpu::kLanes + 1, kMathWarps);
    if (warp < kMathWarps) ptx::mbarrier_init(&shared.sums_arrived[warp], 1);
    ptx::fence_mbarrier_init();
  }
  if (params.has_factors) fill_scales_with_ones(params.layout.stages);
  __syncthreads();
  if (paired) ptx::cluster_sync();

  if (warp < kMathWarps) {
    ptx::setmaxnreg_inc<kRole == Role::kSlim ? 104 : 232>();
    if (params.prefetch > 0) prefetch_weights<Tiles>(params);
    if constexpr (kRole == Role::kFull) {
      if (params.out_is_aligned && threadIdx.x == 0) ptx::prefetch_tensormap(&params.out_map);
      const int first_rank = schedule.k_range(blockIdx.x).part * schedule.pair;
      compute_tiles<Tiles, kRole>(params, warp, SharedStage(params.layout.stages, first_rank, schedule.pair));
    } else {
      compute_tiles<Tiles, kRole>(params, warp, Stage(params.layout.stages));
    }
    ptx::cp_async_bulk_wait_read();
  } else {
    ptx::setmaxnreg_dec<kRole == Role::kSlim ? 32 : 40>();
    if (warp == kGemmOperandWarp) {
      feed_operands<Tiles, kRole == Role::kFull>(params);
    } else if (warp == kGemmScaleWarp && Tiles::kReadsScales) {
      feed_scales<Tiles>(params);
    } else if (warp == kGemmFactorWarp && params.has_factors) {
      feed_factors<Tiles>(params);
    } else if (warp == kGemmScheduleWarp) {
      schedule_tiles(params);
    }
  }
}

}  // namespace ng::sm90
