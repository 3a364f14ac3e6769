// What the roles of a product kernel share.
#pragma once

#include "cuda/sm90/gemm/gemm_kernel.hpp"
#include "cuda/sm90/tiles/load_scales.cuh"

namespace ng::sm90 {

// What an instance is built to do besides its family of tiles.
enum class Role {
  kSlim,   // share K over a cluster, and leave half of an SM to the stream's next kernel
  kFull,   // share K over a cluster, and weights over a pair
  kMixed,  // be gated
};

inline constexpr int kGemmJobs = 4;

// A tile, as the scheduler hands it to the other roles.
struct alignas(16) GemmWork {
  int first_row, rows, column;
  int token_group;  // of the tokens and the output; negative: there are no more tiles
  int group;
  bool weights_must_last;
  bool last;  // of the block; with tickets, only a guess
};

// What a tile's sums are multiplied by after the last block of K, and what is then added.
struct alignas(16) Factors {
  float weight_scales[kTileColumns], bias[kTileColumns], token_scales[kMaxWidth];
};
static_assert(sizeof(Factors) == kFactorBytes);

struct GemmControl {
  GemmWork jobs[kGemmJobs];
  gpu::Ring<kGemmJobs> job_ring;
  gpu::Ring<kFactorSlots> factor_ring;
  gpu::Ring<1> output_ring;           // a tile that is on its way out
  uint64_t sums_arrived[kMathWarps];  // from the blocks that have the rest of K
  volatile int stages_loaded;
};
static_assert(kPipelineBytes + sizeof(GemmControl) <= kGemmControlBytes);

__device__ __forceinline__ GemmControl& gemm_control(uint8_t* base = shared_memory) {
  return *reinterpret_cast<GemmControl*>(base + kPipelineBytes);
}

__device__ __forceinline__ Factors& factors_at(const GemmParams& params, gpu::Cursor at) {
  return reinterpret_cast<Factors*>(shared_memory + params.layout.first_factors)[at.slot];
}

// Calls visit(work) for each of the block's tiles, with the whole warp. `work` is in shared memory.
template <class Visit>
__device__ __forceinline__ void for_each_tile(Visit visit) {
  GemmControl& shared = gemm_control();
#pragma unroll 1
  for (gpu::Cursor at;; at.advance(kGemmJobs)) {
    shared.job_ring.wait_full(at);
    if (gpu::uniform(shared.jobs[at.slot].token_group) < 0) return;
    visit(shared.jobs[at.slot]);
    shared.job_ring.release(at);
  }
}

__device__ __forceinline__ GemmWork dense_work(const GemmSchedule& schedule, int index) {
  const RowTile tile = schedule.dense_tile(index);
  const bool one_fetch = schedule.padded_tiles == 2 && schedule.pair == 2;  // serves both row tiles
  return {tile.first_row,
          tile.rows,
          tile.column,
          0,
          0,
          tile.shares_weights && !one_fetch,
          index + schedule.teams >= schedule.dense_tiles()};
}

// In uniform registers.
__device__ __forceinline__ GemmWork uniform_copy(const GemmWork& work) {
  return {gpu::uniform(work.first_row),   gpu::uniform(work.rows),  gpu::uniform(work.column),
          gpu::uniform(work.token_group), gpu::uniform(work.group), gpu::uniform(work.weights_must_last) != 0,
          gpu::uniform(work.last) != 0};
}

template <int kColumns>
__device__ __forceinline__ WeightRows weight_rows_of(const GemmParams& params, int group, int column) {
  const int first = column * (params.gated ? kScaleBlock : kColumns);
  return {.group = group,
          .first = {first, first + (params.gated ? params.gating.channels : kColumns / 2)},
          .run = kColumns / 2,
          .last = params.weight_rows - 1};
}

}  // namespace ng::sm90
