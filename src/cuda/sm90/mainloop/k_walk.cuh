// A consumer's way through a tile's K, and the scales that it meets there.
#pragma once

#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

// What a tile's token scales are known to be. The loop for decoded weights has no instructions to spare, so
// it leaves out those that do not vary along K.
enum class TokenScaling { kByKTile, kConstant, kOnes };

// A tile's sizes, known to be the same in every lane.
struct TileShape {
  int rows, k_tiles;
  TokenScaling token_scales;
  int block_end;  // the first row of the high half that belongs to the next scale block
};

// The scales of one K tile.
struct KTileScales {
  const float* own;  // the first token's
  int k_tile;        // in the batch

  __device__ __forceinline__ float token(int index) const { return own[kScaleBatch * index]; }
  __device__ __forceinline__ float weights(int unit) const { return token(-1 - unit); }

  // Of one of the K tile's kGroups groups.
  template <int kGroups>
  __device__ __forceinline__ float weights(int unit, int units, int group) const {
    if (kGroups == 1) return weights(unit);
    constexpr int kInFour = kScaleBatch / kGroups;  // K tiles whose scales lie together
    return own[k_tile % kInFour * kGroups + group - k_tile -
               kScaleBatch * (1 + k_tile / kInFour * units + unit)];
  }

  // Of a swap-AB warp's sixteen weight rows in one half, where they share it.
  __device__ __forceinline__ float2 warp_rows(int half, int warp) const {
    const float scale = weights(half * kConsumerWarps + warp);
    return {scale, scale};
  }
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
    const int k_tile = started_ % kScaleBatch;
    if (k_tile == 0) {
      if (started_ != 0) stage_.leave_scales();
      stage_.wait_for_scales();
    }
    ++started_;
    return {stage_.scales() + k_tile, k_tile};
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

}  // namespace ng::sm90
