// The ring of stages, and how operands lie in one. A sum does not depend on the order of its terms, so a lane
// takes sixteen neighbours along K from each half of a K tile, in one load, and both operands feed them in
// the same order. Where a scale covers only one MMA, or tokens have 16 bits, the lane takes eight from each
// quarter.
#pragma once

#include "cuda/formats/traits.cuh"
#include "cuda/parts/ring.cuh"
#include "cuda/portable/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace ng::portable {

// One warp's place in the ring.
class Stage {
 public:
  __device__ __forceinline__ explicit Stage(const Layout& layout) : layout_(layout) {}

  // A stage is full when each producer's copies have landed, and the first has written the header.
  __device__ __forceinline__ static void init_barriers() {
    if (threadIdx.x >= kMaxStages) return;
    ptx::mbarrier_init(&control().full[threadIdx.x], kProducerThreads + 1);
    ptx::mbarrier_init(&control().empty[threadIdx.x], kConsumerThreads / gpu::kLanes);
  }

  __device__ __forceinline__ uint8_t* memory() const {
    return shared_memory + kControlBytes + at_.slot * layout_.stage_bytes;
  }
  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(memory()); }
  __device__ __forceinline__ const Tile& tile() const { return control().headers[at_.slot]; }

  __device__ __forceinline__ void wait_empty() const {
    while (!ptx::mbarrier_test_wait(&control().empty[at_.slot], at_.lap ^ 1)) __nanosleep(32);
  }

  __device__ __forceinline__ void wait_full() const {
    while (!ptx::mbarrier_test_wait(&control().full[at_.slot], at_.lap)) {
    }
  }

  // These two move on to the next stage.
  __device__ __forceinline__ void publish(const Tile& tile) {
    ptx::cp_async_mbarrier_arrive(&control().full[at_.slot]);
    if (threadIdx.x == kConsumerThreads) {
      control().headers[at_.slot] = tile;
      ptx::mbarrier_arrive(&control().full[at_.slot]);
    }
    at_.advance(layout_.stages);
  }

  __device__ __forceinline__ void release() {
    ptx::mbarrier_arrive_warp(&control().empty[at_.slot], [] { return threadIdx.x % gpu::kLanes == 0; });
    at_.advance(layout_.stages);
  }

 private:
  const Layout& layout_;
  gpu::Cursor at_;
};

// Rows of kRowBytes, in some of which the halves of each 128 bytes, or of the row, are swapped so that a
// warp's loads meet no bank twice.
template <int kRowBytes>
__device__ __forceinline__ int swizzled(int row, int byte) {
  constexpr int kLine = least(kRowBytes, 128);
  return row * kRowBytes + (byte ^ ((row * kLine & 128) != 0 ? kLine / 2 : 0));
}

// A thread's four weight rows are neighbours in the output, but lie eight apart in a stage.
__device__ __forceinline__ int tile_row_of(int stage_row) {
  return (stage_row & ~31) + 4 * (stage_row & 7) + (stage_row >> 3 & 3);
}

template <class Traits>
inline constexpr bool kWeightOnly = Traits::kMma != MmaType::kE4m3;

template <class Traits>
__device__ __forceinline__ constexpr StageOffsets offsets_of() {
  return StageOffsets({Traits::kFormat, Traits::kMma});
}

}  // namespace ng::portable
