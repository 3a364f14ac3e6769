// The shared memory of the Hopper MoE kernel.
#pragma once

#include "cuda/moe/tiles.cuh"
#include "cuda/parts/ring.cuh"
#include "cuda/sm90/block.cuh"

namespace ng::sm90 {

using gpu::Cursor;
using gpu::lane_index;
using gpu::MoeParams;

inline constexpr int kJobs = 6;

// A ticket, as the block's roles see it.
struct Job {
  Work work;
  union {
    int pairs[kMaxWidth];                                      // of a tile's rows
    uint32_t router_weights[kMaxCombineStages * kStagePairs];  // of a combine's pairs
  };
};

struct Control {
  Job jobs[kJobs];
  alignas(16) uint32_t row_offsets[round_up(kMaxWidth, 32)];  // the token loader's own
  volatile int stages_loaded;
  gpu::Ring<kJobs> job_ring;
  uint64_t job_done[kJobs];  // the math warps have issued all of the job's stores
  gpu::Ring<kMaxStages> stage_ring;
};
static_assert(sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control() { return *reinterpret_cast<Control*>(shared_memory); }

__device__ __forceinline__ uint8_t* stage_at(const MoeParams& params, int slot) {
  return shared_memory + kControlBytes + slot * params.stage_bytes;
}

__device__ __forceinline__ int* shared_expert_table(const MoeParams& params) {
  return reinterpret_cast<int*>(stage_at(params, params.stages));
}

__device__ __forceinline__ uint8_t* partials_at(const MoeParams& params, int place, int pair) {
  return params.partials + (place * params.schedule.tokens * params.top_k.count + pair) * kPartialBytes;
}

// Where a stage's row of combined scales starts.
__device__ __forceinline__ int scale_row_offset(const MoeParams& params, int row) {
  return kWeightBytes + params.schedule.width * (kScaleBlock + 4 * row);
}

// A math thread owns tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of every sixteen. Their scales lie side by side.
__device__ __forceinline__ int scale_position(int token) {
  return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

__device__ __forceinline__ const float* scale_row(const MoeParams& params, const uint8_t* stage, int row) {
  return reinterpret_cast<const float*>(stage + scale_row_offset(params, row));
}

// A job's sizes, known to be the same in every lane.
struct TileShape {
  int rows, k_blocks;
  int block_end;  // the first weight row of the high half that belongs to the next scale block, or 128

  __device__ __forceinline__ int high_scale_row(int weight_row) const {
    return weight_row < block_end ? 1 : 2;
  }
};

// Calls body(stage memory, its shared address in sixteenths) for each block of K, and keeps the last stage.
template <class Body>
__device__ __forceinline__ void for_each_block(const MoeParams& params, const TileShape& shape, Cursor& stage,
                                               Body body) {
#pragma unroll 1
  for (int left = shape.k_blocks;;) {
    const uint8_t* memory = stage_at(params, stage.slot);
    control().stage_ring.wait_full(stage);
    body(memory, ptx::shared_address(memory) / 16);
    if (--left == 0) return;
    control().stage_ring.release(stage);
    stage.advance(params.stages);
  }
}

}  // namespace ng::sm90
