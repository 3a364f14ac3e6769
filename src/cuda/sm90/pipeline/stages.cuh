// The pipeline of the GEMM and MoE kernels: a ring of stages, each one K tile, and a ring of their scales
// (plan/sm90_layout.hpp).
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/cta.cuh"

namespace ng::sm90 {

struct Pipeline {
  gpu::Ring<kMaxStages> stages;
  gpu::Ring<kScaleSlots> scales;
  volatile int stages_loaded;  // only paces the drawing of tickets
};
static_assert(sizeof(Pipeline) <= kPipelineBytes);

__device__ __forceinline__ Pipeline& pipeline() { return *reinterpret_cast<Pipeline*>(shared_memory); }

// One role's place in the ring.
struct Stage : Cursor {
  const StageLayout& layout;
  Cursor batch;  // a consumer's place in the ring of scales
  uint8_t* base = shared_memory_in_register();

  __device__ __forceinline__ explicit Stage(const StageLayout& of) : layout(of) {}

  __device__ __forceinline__ Pipeline& barriers() const { return *reinterpret_cast<Pipeline*>(base); }

  __device__ __forceinline__ uint8_t* memory() const {
    return base + layout.first_stage + slot * layout.stage_bytes;
  }
  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(memory()); }

  // The scales of the first token, in the batch that a consumer has come to.
  __device__ __forceinline__ const float* scales() const {
    return reinterpret_cast<const float*>(base + layout.first_token_scale + batch.slot * layout.batch_bytes);
  }
  __device__ __forceinline__ void wait_for_scales() const { barriers().scales.wait_full(batch); }
  __device__ __forceinline__ void leave_scales() {
    barriers().scales.release(batch);
    batch.advance(kScaleSlots);
  }

  __device__ __forceinline__ uint64_t* full() const { return &barriers().stages.full[slot]; }
  __device__ __forceinline__ void wait_empty() const { barriers().stages.wait_empty(*this); }
  __device__ __forceinline__ void wait_full() const { barriers().stages.wait_full(*this); }
  __device__ __forceinline__ void release(Cursor at) const { barriers().stages.release(at); }
  __device__ __forceinline__ void release() const { release(*this); }
  __device__ __forceinline__ void release_if(bool wanted, Cursor at) const {
    ptx::mbarrier_arrive_warp_if(&barriers().stages.empty[at.slot], wanted);
  }
  __device__ __forceinline__ void advance() { Cursor::advance(layout.stages); }
  __device__ __forceinline__ void advance_within_lap(int stages) {
    slot += stages;
    if (slot < layout.stages) return;
    slot -= layout.stages;
    lap ^= 1;
  }
  __device__ __forceinline__ void skip(int stages) {
    const int laps = uniform((slot + stages) / layout.stages);
    slot += stages - laps * layout.stages;
    lap ^= laps & 1;
  }
};

// The operand producer's place. Its count tells the scheduler when to draw the next ticket.
struct ProducerStage : Stage {
  using Stage::Stage;
  int loaded = 0;

  __device__ __forceinline__ void advance() {
    barriers().stages_loaded = ++loaded;
    Stage::advance();
  }
  __device__ __forceinline__ void skip(int stages) {
    Stage::skip(stages);
    loaded += stages;
  }
};

// A consumer's place, where a stage may be filled by multicast and so is released to every CTA that fills it.
struct MulticastStage : Stage {
  uint32_t empty_barriers;  // lane i has those of the ith such CTA; zero in the other lanes

  __device__ __forceinline__ MulticastStage(const StageLayout& of, int first_rank, int ctas)
      : Stage(of),
        empty_barriers(lane_index() < ctas ? ptx::mapa(ptx::shared_address(pipeline().stages.empty),
                                                       first_rank + lane_index())
                                           : 0) {}

  __device__ __forceinline__ void release() const { release(*this); }

  // On behalf of kWarps consumer warps.
  template <int kWarps = 1>
  __device__ __forceinline__ void release(Cursor at) const {
    __syncwarp();
    if (empty_barriers != 0)
      ptx::mbarrier_arrive_cluster<kWarps>(empty_barriers + at.slot * sizeof(uint64_t));
  }
};

// Every main loop leaves its last stage in `stage`, for an epilogue to borrow. This gives it back.
template <class Tile, class AnyStage>
__device__ __forceinline__ void leave_stage(const Tile& /*tile*/, AnyStage& stage) {
  if (!Tile::kIsLast) return;
  stage.release();
  stage.advance();
}

}  // namespace ng::sm90
