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

// One role's place in the ring. Every stage's weights come first, then every stage's scales: for each row the
// aligned words that hold them as they are stored, and then for each row the byte of those at which they
// start.
// FP8's scales are always FP32 there.
template <class Config>
struct Strips : Cursor {
  static constexpr int kRowBytes = Config::kRowBytes, kGroups = Config::kScalesInKTile;
  static constexpr int kStripBytes = kStripRows * kRowBytes, kStageRows = kConsumerWarps * kStripRows;
  static constexpr int kScaleBytes = 4 * kGroups;  // of a row

  StripBarriers& barriers;
  const gpu::Gemm& gemm;
  uint8_t* memory;
  int stages;
  FragmentReader<typename Config::Traits> reader;

  __device__ __forceinline__ Strips(StripBarriers& ring, const gpu::Gemm& of, uint8_t* start, int count)
      : barriers(ring), gemm(of), memory(start), stages(count) {}

  __device__ __forceinline__ uint8_t* weights(int strip) const {
    return memory + (slot * kConsumerWarps + strip) * kStripBytes;
  }
  __device__ __forceinline__ uint8_t* scales() const {
    return memory + stages * kConsumerWarps * kStripBytes + slot * kStageRows * (kScaleBytes + 1);
  }
  __device__ __forceinline__ uint8_t& skew(int row) const { return scales()[kStageRows * kScaleBytes + row]; }

  __device__ __forceinline__ void copy_scales(uint8_t* to, const uint8_t* from, int k_tile) const {
    const gpu::ScaleTable& table = gemm.weight_scales;
    if constexpr (Config::kGroupScaled) {
      // Zeros follow a row's last scale.
      const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) % 4);
      const int live = kGroups == 1 ? 1 : min(gemm.k / Config::kGroupK - k_tile * kGroups, kGroups);
#pragma unroll
      for (int at = 0; at < kScaleBytes; at += 4) {
        if (at == 0 || at < skew + (kGroups << table.shift))
          ptx::cp_async_4(ptx::shared_address(to + at), from + (at - skew),
                          __vimin_s32_relu(skew + (live << table.shift) - at, 4));
      }
    } else if (table.dtype == NG_FLOAT32) {
      ptx::cp_async_4(ptx::shared_address(to), from);
    } else {
      *reinterpret_cast<float*>(to) = gpu::load_scale(from, table.dtype);
      __threadfence_block();  // the stage's arrival covers only cp.async
    }
  }

  // A producer warp's share of a stage, the first `strips` of its own. For each, copy(i, destination,
  // barrier) starts the weights. Lane 16i + r brings the scales of strip i's row r, which are at `scale` and
  // belong to `k_tile`.
  template <class Copy>
  __device__ __forceinline__ void load(int producer, int strips, const uint8_t* scale, int k_tile,
                                       Copy copy) {
    const int first = producer * kStripsPerProducer, lane = threadIdx.x % gpu::kLanes,
              row = first * kStripRows + lane;
    uint64_t* full = &barriers.full[slot];
    barriers.wait_empty(*this);
    if constexpr (Config::kGroupScaled) {
      skew(row) = reinterpret_cast<uintptr_t>(scale) % 4;
      __syncwarp();
    }
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full, max(0, min(strips, kStripsPerProducer)) * kStripBytes);
#pragma unroll
      for (int i = 0; i < kStripsPerProducer; ++i) {
        if (i < strips) copy(i, ptx::shared_address(weights(first + i)), full);
      }
    }
    if (lane / kStripRows < strips) copy_scales(scales() + row * kScaleBytes, scale, k_tile);
    ptx::cp_async_mbarrier_arrive(full);
    advance(stages);
  }

  // For the group that the thread's place in its quad names.
  __device__ __forceinline__ float own_scale(int row) const {
    const uint8_t* words = scales() + row * kScaleBytes;
    if constexpr (!Config::kGroupScaled) return *reinterpret_cast<const float*>(words);
    const gpu::ScaleTable& table = gemm.weight_scales;
    return gpu::load_shared_scale<Config::kFormat>(words + skew(row) + (threadIdx.x % kGroups << table.shift),
                                                   table.dtype);
  }

  __device__ __forceinline__ static bool has_results(int warp) { return lane_index() % 4 == warp / 2; }

  // Lane 4g + warp / 2 gets the scaled results of the strip's rows g and g + 8. Frees the stage.
  __device__ __forceinline__ float2 multiply(const uint8_t* vectors, int warp, float vector_scale) {
    const int lane = threadIdx.x % gpu::kLanes;
    const int row = warp * kStripRows + lane / 4;
    float mma_accum[kGroups][4];
    float2 own;
    if constexpr (Config::kNeedsDecoding) {
      Fragment<Config::kGroupK> rows[kGroups];
      barriers.wait_full(*this);
      own = {own_scale(row), own_scale(row + 8)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) reader.read(rows[group], weights(warp), group);
      ptx::wgmma_fence();
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        issue_mma(mma_accum[group], rows[group],
                  (ptx::shared_address(vectors) + group * Config::kGroupK) / 16);
      ptx::wgmma_commit_group();
    } else {
      barriers.wait_full(*this);
      start_mma(mma_accum[0], ptx::shared_address(weights(warp / 4 * 4)) / 16,
                ptx::shared_address(vectors) / 16);
      own = {own_scale(row), own_scale(row + 8)};
    }
    own = {own.x * vector_scale, own.y * vector_scale};
    float2 group_scales[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      group_scales[group] = kGroups == 1 ? own : from_quad_lane(own, group);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) ptx::wgmma_wait_group<0>(mma_accum[group]);
    barriers.release(*this);
    advance(stages);

    float2 sums{-0.0F, -0.0F};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float* four = mma_accum[group];
      sums = {fmaf(warp % 2 == 0 ? four[0] : four[1], group_scales[group].x, sums.x),
              fmaf(warp % 2 == 0 ? four[2] : four[3], group_scales[group].y, sums.y)};
    }
    return sums;
  }
};
static_assert(kStripsPerProducer * kStripRows == gpu::kLanes);

// Eight lanes store each vector, in wgmma's swizzle.
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, uint4 bytes) {
  reinterpret_cast<uint4*>(vectors + vector * kTokenBytes)[(lane_index() ^ vector) % gpu::kGroupLanes] =
      bytes;
}

}  // namespace ng::sm90
