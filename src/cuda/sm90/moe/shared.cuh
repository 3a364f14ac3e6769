// The shared memory of the Hopper MoE kernel.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/parts/group_table.cuh"
#include "cuda/sm90/tiles/stages.cuh"

namespace ng::sm90 {

using gpu::Cursor;
using gpu::MoeParams;

inline constexpr int kJobs = 6;

// A ticket, as the block's roles see it.
struct Job {
  Work work;
  union {
    struct {
      int pairs[kMaxWidth];               // of a tile's rows
      float weight_scales[kTileColumns];  // with scales_last
    };
    uint32_t router_weights[kMaxCombineStages * kMaxStagePairs];  // of a combine's pairs
  };
};

struct Control {
  Job jobs[kJobs];
  alignas(16) uint32_t row_offsets[round_up(kMaxWidth, 32)];  // the token loader's own
  volatile int stages_loaded;
  gpu::Ring<kJobs> job_ring;
  uint64_t job_done[kJobs];  // the math warps have issued all of the job's stores
};
static_assert(kPipelineBytes + sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control() {
  return *reinterpret_cast<Control*>(shared_memory + kPipelineBytes);
}

__device__ __forceinline__ int* shared_expert_table(const MoeParams& params) {
  return reinterpret_cast<int*>(shared_memory + params.stages.end);
}

__device__ __forceinline__ uint8_t* partials_at(const MoeParams& params, int place, int pair) {
  return params.partials + (place * params.schedule.tokens * params.top_k.count + pair) * kPartialBytes;
}

}  // namespace ng::sm90
