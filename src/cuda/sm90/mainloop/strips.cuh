// GEMVs on the tensor cores, for decode. A strip is 16 weight rows by one K tile, and
// has a vector of its own. A stage holds eight strips, one for each consumer warp: they are wgmma's A
// operand, their eight vectors are its B operand, and each warp keeps only its own column of the result.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/mainloop/mma.cuh"

namespace ng::sm90 {

// One warp cannot issue such small copies fast enough.
inline constexpr int kStripsPerProducer = kConsumerWarps / kProducerWarps;
inline constexpr int kVectorsAtOnce = kConsumerThreads / gpu::kGroupLanes;

// Two CTAs of one kernel on an SM would share its bandwidth while another SM idles. Registers keep the up
// CTAs apart, and shared memory the down CTAs; one of each still fits.
constexpr int kUpRegisters = 88;
constexpr int kDownRegisters = 80;
static_assert(2 * kUpRegisters * kCtaThreads > 65536 &&
              (kUpRegisters + kDownRegisters) * kCtaThreads <= 65536);

using StripBarriers = gpu::Ring<kMaxStripStages>;

__device__ __forceinline__ void init(StripBarriers& barriers, int warp) {
  if (!ptx::elect_sync()) return;
  barriers.init(warp, (1 + gpu::kLanes) * kProducerWarps, kConsumerWarps);
  ptx::fence_proxy_async();
}

// One role's place in the ring. Every stage's weights come first, then every stage's scales, one for each
// row.
template <class Config>
struct Strips : Cursor {
  static constexpr int kRowBytes = Config::kRowBytes;
  static_assert(Config::kScalesInKTile == 1);
  static constexpr int kStripBytes = kStripRows * kRowBytes;

  StripBarriers& barriers;
  uint8_t* memory;
  int stages;

  __device__ __forceinline__ Strips(StripBarriers& ring, uint8_t* start, int count)
      : barriers(ring), memory(start), stages(count) {}

  __device__ __forceinline__ uint8_t* weights(int strip) const {
    return memory + (slot * kConsumerWarps + strip) * kStripBytes;
  }
  __device__ __forceinline__ float* scales(int strip) const {
    return reinterpret_cast<float*>(memory + stages * kConsumerWarps * kStripBytes) +
           (slot * kConsumerWarps + strip) * kStripRows;
  }

  // A producer warp's share of a stage, the first `strips` of its own. For each, copy(i, destination,
  // barrier) starts the weights. Lane 16i + r brings the `scale` of strip i's row r.
  template <class Copy>
  __device__ __forceinline__ void load(int producer, int strips, const float* scale, Copy copy) {
    const int first = producer * kStripsPerProducer;
    uint64_t* full = &barriers.full[slot];
    barriers.wait_empty(*this);
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full, max(0, min(strips, kStripsPerProducer)) * kStripBytes);
#pragma unroll
      for (int i = 0; i < kStripsPerProducer; ++i) {
        if (i < strips) copy(i, ptx::shared_address(weights(first + i)), full);
      }
    }
    if (threadIdx.x % gpu::kLanes / kStripRows < max(strips, 0))
      ptx::cp_async_4(ptx::shared_address(scales(first) + threadIdx.x % gpu::kLanes), scale);
    ptx::cp_async_mbarrier_arrive(full);
    advance(stages);
  }

  // With g = lane / 4, returns the scaled results of the strip's rows g and g + 8. Frees the stage.
  __device__ __forceinline__ float2 multiply(const uint8_t* vectors, int warp, float vector_scale) {
    const int lane = threadIdx.x % gpu::kLanes;
    float mma_accum[4];
    if constexpr (Config::kNeedsDecoding) {
      Fragment<kTileK> rows;
      const FragmentReader<typename Config::Traits> reader;
      barriers.wait_full(*this);
      reader.read(rows, weights(warp));
      start_mma(mma_accum, rows, ptx::shared_address(vectors) / 16);
    } else {
      barriers.wait_full(*this);
      start_mma(mma_accum, ptx::shared_address(weights(warp / 4 * 4)) / 16,
                ptx::shared_address(vectors) / 16);
    }
    const float upper_scale = scales(warp)[lane / 4] * vector_scale;
    const float lower_scale = scales(warp)[lane / 4 + 8] * vector_scale;
    ptx::wgmma_wait_group<0>(mma_accum);
    barriers.release(*this);
    advance(stages);
    const int holder = (lane & ~3) | warp / 2;
    return {__shfl_sync(gpu::kWholeWarp, warp % 2 == 0 ? mma_accum[0] : mma_accum[1], holder) * upper_scale,
            __shfl_sync(gpu::kWholeWarp, warp % 2 == 0 ? mma_accum[2] : mma_accum[3], holder) * lower_scale};
  }
};
static_assert(kStripsPerProducer * kStripRows == gpu::kLanes);

// Eight lanes store each vector, in wgmma's swizzle.
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, uint4 bytes) {
  reinterpret_cast<uint4*>(vectors + vector * kTokenBytes)[(lane_index() ^ vector) % gpu::kGroupLanes] =
      bytes;
}

}  // namespace ng::sm90
