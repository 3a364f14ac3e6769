// A consumer's way through a tile's K, and the scales that it meets there.
#pragma once

#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/group_scales.cuh"

namespace ng::sm90 {

// What a tile's token scales are known to be. The loops for decoded weights have no instructions to spare, so
// the common formats have ones that leave out those that do not vary along K.
enum class TokenScaling { kByKTile, kConstant, kOnes };

// A tile's sizes, known to be the same in every lane.
struct TileShape {
  int rows, k_tiles;
  TokenScaling token_scales;
  int block_end;                    // the first row of the high half that belongs to the next scale block
  RowScales row_scales, row_zeros;  // the thread's own, of group-scaled weights
};

// A swap-AB thread's share of the scales of kTokens tokens; without kLoad, ones.
template <int kTokens, bool kLoad = true>
struct TokenScales {
  float values[kTokens / 4];

  TokenScales() = default;
  __device__ __forceinline__ TokenScales(const KTileScales& scales, int own_m) {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) values[i] = kLoad ? scales.token(own_m + i / 2 * 8 + i % 2) : 1.0F;
  }

  __device__ __forceinline__ float operator()(int i) const { return values[i]; }
};

// After a loop that left them out.
template <class Tile>
__device__ __forceinline__ void apply_constant_token_scales(Tile& tile, const TileShape& shape,
                                                            const float* batch) {
  if (shape.token_scales == TokenScaling::kConstant)
    transform(tile, [&](float sum, int, int m) { return sum * batch[kScaleBatch * m]; });
}

// Whatever a warp does between one MMA's end and the next one's start leaves the tensor cores to the other
// warpgroup alone, so the bookkeeping happens in flight:
//
//   do { start an MMA; scales(); ...; start the last; look_ahead(); wait for it; move_on(); promote }
//   while (more());
class KWalk {
 public:
  __device__ __forceinline__ KWalk(const TileShape& shape, Stage& stage)
      : stage_(stage), left_(shape.k_tiles), address_(stage.address() / 16) {
    stage.wait_full();
  }

  __device__ __forceinline__ ~KWalk() { stage_.leave_scales(); }

  // Of the stage, in sixteenths.
  __device__ __forceinline__ uint32_t address() const { return address_; }

  // Once for each K tile. They last until the next call.
  __device__ __forceinline__ KTileScales scales() {
    if (started_ % kScaleBatch == 0) {
      if (started_ != 0) stage_.leave_scales();
      stage_.wait_for_scales();
    }
    return {stage_.scales(), started_++};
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
  Cursor done_;
  bool ready_ = false;
};

// The same for the loops that decode their weights. They are bound by the instructions that a warp issues, so
// this has few, and no branch but the loops' own:
//
//   do { start_batch(); do { ...; start the last MMA; wait_for_next(); wait for it; move_on(); promote }
//                       while (more_in_batch()); } while (more());
class BatchWalk {
 public:
  __device__ __forceinline__ BatchWalk(const TileShape& shape, Stage& stage)
      : stage_(stage), k_tiles_(shape.k_tiles), memory_(stage.memory()) {
    stage.wait_full();
  }

  __device__ __forceinline__ ~BatchWalk() { stage_.leave_scales(); }

  __device__ __forceinline__ const uint8_t* memory() const { return memory_; }
  __device__ __forceinline__ KTileScales scales() const { return scales_; }

  __device__ __forceinline__ void start_batch() {
    if (scales_.k_tile != 0) stage_.leave_scales();
    stage_.wait_for_scales();
    scales_.batch = stage_.scales();
    batch_end_ = min(scales_.k_tile + kScaleBatch, k_tiles_);
  }

  // While it holds one stage, so a burst must leave a stage out.
  __device__ __forceinline__ void wait_for_next() {
    done_ = stage_;
    if (scales_.k_tile + 1 < k_tiles_) stage_.advance();
    stage_.wait_full();
  }

  __device__ __forceinline__ void move_on() {
    memory_ = stage_.memory();
    ++scales_.k_tile;
    stage_.release_if(more(), done_);
  }

  // These two take the place of the last two, in a loop that decodes the next K tile while an MMA runs.
  __device__ __forceinline__ void look_into_next() {
    wait_for_next();
    memory_ = stage_.memory();
    ++scales_.k_tile;
    if (!more_in_batch() && more()) start_batch();
  }
  __device__ __forceinline__ void release_previous() const { stage_.release_if(more(), done_); }

  __device__ __forceinline__ bool more_in_batch() const { return scales_.k_tile < batch_end_; }
  __device__ __forceinline__ bool more() const { return scales_.k_tile < k_tiles_; }

 private:
  Stage& stage_;
  unsigned k_tiles_, batch_end_ = 0;
  const uint8_t* memory_;
  KTileScales scales_{};
  Cursor done_;
};

}  // namespace ng::sm90
