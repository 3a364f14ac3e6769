// The pipeline that every tiled kernel has: a ring of stages, each one block of K, and a ring of their scales
// (plan/sm90_layout.hpp).
#pragma once

#include "cuda/parts/ring.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/sm90/block.cuh"

namespace ng::sm90 {

using gpu::lane_index;

struct Pipeline {
  gpu::Ring<kMaxStages> stages;
  gpu::Ring<kScaleSlots> scales;
};
static_assert(sizeof(Pipeline) <= kPipelineBytes);

__device__ __forceinline__ Pipeline& pipeline() { return *reinterpret_cast<Pipeline*>(shared_memory); }

// One role's place in the ring.
struct Stage : gpu::Cursor {
  const StageLayout& layout;
  gpu::Cursor batch;  // a math warp's place in the ring of scales
  uint8_t*
      base;  // of shared memory. The compiler would otherwise reread a slow special register in each loop.

  __device__ __forceinline__ explicit Stage(const StageLayout& of)
      : layout(of),
        base(static_cast<uint8_t*>(__cvta_shared_to_generic(
            static_cast<uint32_t>(gpu::uniform(ptx::shared_address(shared_memory)))))) {}

  __device__ __forceinline__ Pipeline& barriers() const { return *reinterpret_cast<Pipeline*>(base); }

  __device__ __forceinline__ uint8_t* memory() const {
    return base + layout.first_stage + slot * layout.stage_bytes;
  }
  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(memory()); }

  // The scales of the first token, in the batch that a math warp has come to.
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
  __device__ __forceinline__ void release(gpu::Cursor at) const { barriers().stages.release(at); }
  __device__ __forceinline__ void release() const { release(*this); }
  __device__ __forceinline__ void advance() { Cursor::advance(layout.stages); }
  __device__ __forceinline__ void skip(int stages) {
    const int laps = gpu::uniform((slot + stages) / layout.stages);
    slot += stages - laps * layout.stages;
    lap ^= laps & 1;
  }
};

// For math warps whose block may be one of a pair that fills each other's stages.
struct SharedStage : Stage {
  uint32_t empty_barriers;  // lane i has those of the pair's block i; zero in the other lanes

  __device__ __forceinline__ SharedStage(const StageLayout& of, int first_rank, int blocks)
      : Stage(of),
        empty_barriers(lane_index() < blocks ? ptx::mapa(ptx::shared_address(pipeline().stages.empty),
                                                         first_rank + lane_index())
                                             : 0) {}

  __device__ __forceinline__ void release() const { release(*this); }

  // On behalf of kWarps math warps.
  template <int kWarps = 1>
  __device__ __forceinline__ void release(gpu::Cursor at) const {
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

// What a tile's token scales are known to be. Only int4 loops are short enough of time to care.
enum class TokenScaling { kByBlock, kConstant, kOnes };

// A tile's sizes, known to be the same in every lane.
struct TileShape {
  int rows, k_blocks;
  TokenScaling token_scales;
  int block_end = kScaleBlock;  // the first row of the high half that belongs to the next scale block
};

// The scales of one block of K.
struct BlockScales {
  const float* own;  // the first token's
  int block;         // in the batch

  __device__ __forceinline__ float token(int index) const { return own[kScaleBatch * index]; }
  __device__ __forceinline__ float weights(int unit) const { return token(-1 - unit); }

  // Of one of the block's two groups of 64.
  __device__ __forceinline__ float weights(int unit, int units, int group) const {
    return own[block % 2 * 2 + group - block - kScaleBatch * (1 + block / 2 * units + unit)];
  }
};

// A zero that the compiler cannot see through. As a product's `accumulate`, it keeps the product in the very
// registers of the one before; the compiler would otherwise overlap the two, and spill.
__device__ __forceinline__ int opaque_zero(int not_negative) {
  return static_cast<unsigned>(not_negative) >> 31;
}

// A math warp's way through a tile's blocks of K. Whatever a warp does between one product's end and the next
// one's start leaves the tensor cores to the other warpgroup alone, so the bookkeeping happens in flight:
//
//   do { start a product; scales(); ...; start the last; look_ahead(); wait for it; move_on(); promote }
//   while (more());
class BlockWalk {
 public:
  __device__ __forceinline__ BlockWalk(const TileShape& shape, Stage& stage)
      : stage_(stage), left_(shape.k_blocks), address_(stage.address() / 16) {
    stage.wait_full();
  }

  __device__ __forceinline__ ~BlockWalk() { stage_.leave_scales(); }

  // Of the stage, in sixteenths.
  __device__ __forceinline__ uint32_t address() const { return address_; }

  // Once for each block. They last until the next call.
  __device__ __forceinline__ BlockScales scales() {
    const int block = started_ % kScaleBatch;
    if (block == 0) {
      if (started_ != 0) stage_.leave_scales();
      stage_.wait_for_scales();
    }
    ++started_;
    return {stage_.scales() + block, block};
  }

  __device__ __forceinline__ void look_ahead() {
    --left_;
    done_ = stage_;
    if (more()) stage_.advance();
    address_ = stage_.address() / 16;
    ready_ = ptx::mbarrier_test_wait(stage_.full(), stage_.lap) | !more();
    asm volatile("" : "+r"(address_));
  }

  __device__ __forceinline__ void move_on() {
    if (more()) stage_.release(done_);
    ptx::mbarrier_wait_unless(ready_, stage_.full(), stage_.lap);
  }

  __device__ __forceinline__ bool more() const { return left_ > 0; }
  __device__ __forceinline__ int in_place() const { return opaque_zero(left_); }

 private:
  Stage& stage_;
  int left_;
  unsigned started_ = 0;
  uint32_t address_;
  gpu::Cursor done_;
  bool ready_ = false;
};

}  // namespace ng::sm90
