// GEMVs on the tensor cores, for decode. A strip is 16 weight rows by one K tile, and
// has a vector of its own. A stage holds eight strips, one for each consumer warp: they are wgmma's A
// operand, their eight vectors are its B operand, and each warp keeps only its own column of the result.
#pragma once

#include "cuda/parts/fragment_order.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/mainloop/scaled_rows.cuh"
#include "cuda/sm90/pairs/params.hpp"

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
  barriers.init<kCtaWarps>(warp, (1 + gpu::kLanes) * kProducerWarps, kConsumerWarps);
  ptx::fence_proxy_async();
}

// Where a producer's lane finds its row's scales of a K tile, and the zero points or the global scale.
struct RowSources {
  const uint8_t *scales, *seconds;

  __device__ __forceinline__ static RowSources of(const PairParams& params, int expert, int row, int k_tile) {
    const bool shared = expert == params.shared_id;
    return {(shared ? params.shared_scales : params.scales.data) +
                params.scales.offset(shared ? 0 : expert, row, k_tile),
            params.seconds.data + params.seconds.offset(expert, row, k_tile)};
  }

  __device__ __forceinline__ RowSources after(const PairParams& params, int k_tiles) const {
    return {scales + int64_t{k_tiles} * params.scales.k_tile_bytes,
            seconds + int64_t{k_tiles} * params.seconds.k_tile_bytes};
  }
};

// One role's place in the ring. Every stage's weights come first, then every stage's tables: for each row the
// aligned words that hold its scales as they are stored, then those of any second table, and then for each
// row the bytes at which both start. Beside FP8 tokens, FP8's scales are always FP32 there.
template <class Config>
struct Strips : Cursor {
  static constexpr KernelKind kKind{Config::kFormat, Config::kMma};
  static constexpr int kRowBytes = Config::kRowBytes, kGroups = Config::kScalesInKTile;
  static constexpr int kStripBytes = kStripRows * kRowBytes, kStageRows = kConsumerWarps * kStripRows;
  static constexpr int kScaleBytes = strip_scale_bytes(kKind), kSecondBytes = strip_second_bytes(kKind);
  static constexpr int kVectorBytes = vector_bytes(kKind);

  StripBarriers& barriers;
  const PairParams& params;
  uint8_t* memory;
  int stages;
  FragmentReader<
      std::conditional_t<Config::kWeightOnly, gpu::Sizes<Config::kFormat>, typename Config::Traits>>
      reader;

  __device__ __forceinline__ Strips(StripBarriers& ring, const PairParams& of, uint8_t* start)
      : barriers(ring), params(of), memory(start), stages(of.stages) {}

  __device__ __forceinline__ uint8_t* weights(int strip) const {
    return memory + (slot * kConsumerWarps + strip) * kStripBytes;
  }
  __device__ __forceinline__ uint8_t* scales(int row) const {
    return memory + stages * kConsumerWarps * kStripBytes +
           slot * kStageRows * (kScaleBytes + kSecondBytes + 1) + row * kScaleBytes;
  }
  __device__ __forceinline__ uint8_t* seconds(int row) const {
    return scales(kStageRows) + row * kSecondBytes;
  }
  __device__ __forceinline__ uint8_t& skews(int row) const { return seconds(kStageRows)[row]; }
  __device__ __forceinline__ bool has_seconds() const {
    return kSecondBytes != 0 && params.seconds.data != nullptr;
  }

  __device__ __forceinline__ static int skew_of(const uint8_t* from) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(from) % 4);
  }

  // Zeros follow a row's last element.
  template <int kBytes>
  __device__ __forceinline__ void copy_words(uint8_t* to, const uint8_t* from, const RowTable& table,
                                             int k_tile) const {
    const int skew = skew_of(from),
              live = k_tile + 1 == params.k_tiles.value ? table.wanted_last : table.wanted;
#pragma unroll
    for (int at = 0; at < kBytes; at += 4) {
      if (at == 0 || at < skew + table.wanted)
        ptx::cp_async_4(ptx::shared_address(to + at), from + (at - skew),
                        __vimin_s32_relu(skew + live - at, 4));
    }
  }

  __device__ __forceinline__ void copy_tables(int row, RowSources from, int k_tile) const {
    if constexpr (Config::kGroupScaled) {
      copy_words<kScaleBytes>(scales(row), from.scales, params.scales, k_tile);
      if (has_seconds()) copy_words<kSecondBytes>(seconds(row), from.seconds, params.seconds, k_tile);
    } else if (params.scales.dtype == NG_FLOAT32) {
      ptx::cp_async_4(ptx::shared_address(scales(row)), from.scales);
    } else {
      *reinterpret_cast<float*>(scales(row)) = gpu::load_scale(from.scales, params.scales.dtype);
      __threadfence_block();  // the stage's arrival covers only cp.async
    }
  }

  // A producer warp's share of a stage, the first `strips` of its own. For each, copy(i, destination,
  // barrier) starts the weights. Lane 16i + r brings the tables of strip i's row r, which are at `from` and
  // belong to `k_tile`.
  template <class Copy>
  __device__ __forceinline__ void load(int producer, int strips, RowSources from, int k_tile, Copy copy) {
    const int first = producer * kStripsPerProducer, lane = threadIdx.x % gpu::kLanes,
              row = first * kStripRows + lane;
    uint64_t* full = &barriers.full[slot];
    barriers.wait_empty(*this);
    if constexpr (Config::kGroupScaled) {
      skews(row) = skew_of(from.scales) | (kSecondBytes != 0 ? skew_of(from.seconds) << 2 : 0);
      __syncwarp();
    }
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(full, max(0, min(strips, kStripsPerProducer)) * kStripBytes);
#pragma unroll
      for (int i = 0; i < kStripsPerProducer; ++i) {
        if (i < strips) copy(i, ptx::shared_address(weights(first + i)), full);
      }
    }
    if (lane / kStripRows < strips) copy_tables(row, from, k_tile);
    ptx::cp_async_mbarrier_arrive(full);
    advance(stages);
  }

  // For the group that the thread's place in its quad names.
  __device__ __forceinline__ float own_scale(int row) const {
    if constexpr (!Config::kGroupScaled) return *reinterpret_cast<const float*>(scales(row));
    const RowTable& table = params.scales;
    return gpu::load_shared_scale<Config::kFormat>(
        scales(row) + skews(row) + (threadIdx.x % kGroups << table.shift), table.dtype);
  }

  // As decode_halves reads them: those of the 32 weights that the thread's place in its quad names.
  struct Tables {
    const Strips& of;
    int row;

    __device__ __forceinline__ static int own(const RowTable& table) {
      return (threadIdx.x % 4 * table.wanted / 4) & -(1 << table.shift);
    }
    __device__ __forceinline__ bool has_scales() const { return true; }
    __device__ __forceinline__ bool has_zeros() const {
      return info_of(Config::kFormat).zero_point && of.has_seconds();
    }
    __device__ __forceinline__ ng_format dtype() const { return of.params.scales.dtype; }
    __device__ __forceinline__ const uint8_t* scale(int /*half*/, int r) const {
      return of.scales(row + 8 * r) + of.skews(row + 8 * r) % 4 + own(of.params.scales);
    }
    __device__ __forceinline__ const uint8_t* zero(int /*half*/, int r) const {
      return of.seconds(row + 8 * r) + of.skews(row + 8 * r) / 4 + own(of.params.seconds);
    }
  };

  __device__ __forceinline__ static bool has_results(int warp) { return lane_index() % 4 == warp / 2; }

  // Lane 4g + warp / 2 gets the scaled results of the strip's rows g and g + 8. Frees the stage.
  __device__ __forceinline__ float2 multiply(const uint8_t* vectors, int warp,
                                             float vector_scale) requires(Config::kWeightOnly) {
    const int row = warp * kStripRows + threadIdx.x % gpu::kLanes / 4;
    barriers.wait_full(*this);
    WideFragment rows[1];
    decode_halves<Config>(rows, 0, Tables{*this, row}, weights(warp));
    float four[4];
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const uint32_t b = (ptx::shared_address(vectors) + step / 4 * kSwizzleBytes) / 16 + step % 4 * 2;
      wide_mma<Config::kMma>(four, rows[0].steps[step], ptx::wgmma_descriptor(b), step);
    }
    ptx::wgmma_commit_group();
    const float unit = vector_scale * ScaledRows<Config>::Scaled::kUnit;
    float2 own{unit, unit};
    if (info_of(Config::kFormat).global_scale && has_seconds())
      own = {unit * *reinterpret_cast<const float*>(seconds(row)),
             unit * *reinterpret_cast<const float*>(seconds(row + 8))};
    ptx::wgmma_wait_group<0>(four);
    barriers.release(*this);
    advance(stages);
    return {(warp % 2 == 0 ? four[0] : four[1]) * own.x, (warp % 2 == 0 ? four[2] : four[3]) * own.y};
  }

  __device__ __forceinline__ float2 multiply(const uint8_t* vectors, int warp,
                                             float vector_scale) requires(!Config::kWeightOnly) {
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

// The same for sixteen 16-bit values each. Eight vectors have a panel for each half of the K tile.
template <class Config>
__device__ __forceinline__ void store_vector(uint8_t* vectors, int vector, const uint32_t (&pairs)[8]) {
  const int part = lane_index() % gpu::kGroupLanes;
  const auto chunk = [&](int index) {
    return vectors + (vector / 8 * 2 + index / 8) * kSwizzleBytes + vector % 8 * kTokenBytes +
           (index ^ vector) % 8 * 16;
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t* eight = pairs + i / 4 * 4;
    if constexpr (Config::kInFragmentOrder) {
      reinterpret_cast<uint32_t*>(chunk(part % 2 * 8 + i))[part / 2] =
          gpu::wide_fragment_pair({eight[0], eight[1], eight[2], eight[3]}, i % 4);
    } else if (i % 4 == 0) {
      *reinterpret_cast<uint4*>(chunk(2 * part + i / 4)) = {eight[0], eight[1], eight[2], eight[3]};
    }
  }
}

}  // namespace ng::sm90
