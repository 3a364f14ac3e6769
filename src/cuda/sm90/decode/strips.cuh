// The pipeline of the decode kernels. A strip is 16 weight rows by one K tile, and a vector is a K tile of
// one token. A stage holds eight strips. Four of them are wgmma's A operand, and eight vectors its B operand.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/decode/params.hpp"
#include "cuda/sm90/mainloop/scaled_rows.cuh"

namespace ng::sm90 {

// One warp cannot issue such small copies fast enough.
inline constexpr int kStripsPerProducer = kConsumerWarps / kProducerWarps;

// Of the pair kernels. Two CTAs of one kernel on an SM would share its bandwidth while another SM idles.
// Registers keep the up CTAs apart, and shared memory the down CTAs; one of each still fits.
constexpr int kUpRegisters = 88;
constexpr int kDownRegisters = 80;
static_assert(2 * kUpRegisters * kCtaThreads > 65536 &&
              (kUpRegisters + kDownRegisters) * kCtaThreads <= 65536);

using StripBarriers = gpu::Ring<kMaxStripStages>;

__device__ __forceinline__ void init(StripBarriers& barriers, int warp, int readers = kConsumerWarps) {
  if (!ptx::elect_sync()) return;
  barriers.init<kCtaWarps>(warp, (1 + gpu::kLanes) * kProducerWarps, readers);
  ptx::fence_proxy_async();
}

// An up kernel's dependency wait. The down kernel reads the call's inputs before its own, so they are passed
// on to it. It cannot start until every CTA lets it, so one is enough for that, and the last is the likeliest
// to be idle.
__device__ __forceinline__ void wait_for_inputs() {
  ptx::griddepcontrol_wait();
  if (blockIdx.x + 1 == gridDim.x) ptx::fence_and_launch_dependents();
}

// Where a producer's lane finds its row's scales of a K tile, and the zero points or the global scale.
struct RowSources {
  const uint8_t *scales, *seconds;

  __device__ __forceinline__ static RowSources of(const DecodeParams& params, int expert, int row,
                                                  int k_tile) {
    const bool shared = expert == params.shared_id;
    return {(shared ? params.shared_scales : params.scales.data) +
                params.scales.offset(shared ? 0 : expert, row, k_tile),
            params.seconds.data + params.seconds.offset(expert, row, k_tile)};
  }

  __device__ __forceinline__ RowSources after(const DecodeParams& params, int k_tiles) const {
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
  const DecodeParams& params;
  uint8_t* memory;
  int stages;
  FragmentReader<
      std::conditional_t<Config::kWeightOnly, gpu::Sizes<Config::kFormat>, typename Config::Traits>>
      reader;

  __device__ __forceinline__ Strips(StripBarriers& ring, const DecodeParams& of, uint8_t* start)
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

  // Lane 4g + t has a strip's rows g and g + 8 times vectors 2t and 2t + 1, for each scale of those rows.
  struct Products {
    static constexpr int kCount = Config::kWeightOnly ? 1 : kGroups;
    float accum[kCount][4];
    float2 scales[kCount];

    __device__ __forceinline__ void wait() {
#pragma unroll
      for (auto& four : accum) ptx::wgmma_wait_group<0>(four);
    }
  };

  // By a warpgroup, on four strips of a full stage. `factor` goes into the scales.
  __device__ __forceinline__ void start(Products& products, const uint8_t* vectors, int strip,
                                        float factor) requires(Config::kWeightOnly) {
    const int row = strip * kStripRows + threadIdx.x % gpu::kLanes / 4;
    WideFragment rows[1];
    decode_halves<Config>(rows, 0, Tables{*this, row}, weights(strip));
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const uint32_t b = (ptx::shared_address(vectors) + step / 4 * kSwizzleBytes) / 16 + step % 4 * 2;
      wide_mma<Config::kMma>(products.accum[0], rows[0].steps[step], ptx::wgmma_descriptor(b), step);
    }
    ptx::wgmma_commit_group();
    const float unit = factor * ScaledRows<Config>::Scaled::kUnit;
    products.scales[0] = {unit, unit};
    if (info_of(Config::kFormat).global_scale && has_seconds())
      products.scales[0] = {unit * *reinterpret_cast<const float*>(seconds(row)),
                            unit * *reinterpret_cast<const float*>(seconds(row + 8))};
  }

  __device__ __forceinline__ void start(Products& products, const uint8_t* vectors, int strip,
                                        float factor) requires(!Config::kWeightOnly) {
    const int row = strip * kStripRows + threadIdx.x % gpu::kLanes / 4;
    float2 own;
    if constexpr (Config::kNeedsDecoding) {
      Fragment<Config::kGroupK> rows[kGroups];
      own = {own_scale(row), own_scale(row + 8)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) reader.read(rows[group], weights(strip), group);
      ptx::wgmma_fence();
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        issue_mma(products.accum[group], rows[group],
                  (ptx::shared_address(vectors) + group * Config::kGroupK) / 16);
      ptx::wgmma_commit_group();
    } else {
      start_mma(products.accum[0], ptx::shared_address(weights(strip / 4 * 4)) / 16,
                ptx::shared_address(vectors) / 16);
      own = {own_scale(row), own_scale(row + 8)};
    }
    own = {own.x * factor, own.y * factor};
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      products.scales[group] = kGroups == 1 ? own : from_quad_lane(own, group);
  }

  __device__ __forceinline__ void leave() {
    barriers.release(*this);
    advance(stages);
  }

  // A stage of GEMVs: each warp has a strip and a vector of its own, and keeps only that column of the
  // result. Lane 4g + warp / 2 gets the scaled results of rows g and g + 8.
  __device__ __forceinline__ float2 multiply(const uint8_t* vectors, int warp, float vector_scale) {
    Products products;
    barriers.wait_full(*this);
    start(products, vectors, warp, vector_scale);
    products.wait();
    leave();

    float2 sums{-0.0F, -0.0F};
#pragma unroll
    for (int i = 0; i < Products::kCount; ++i) {
      const float* four = products.accum[i];
      sums = {fmaf(warp % 2 == 0 ? four[0] : four[1], products.scales[i].x, sums.x),
              fmaf(warp % 2 == 0 ? four[2] : four[3], products.scales[i].y, sums.y)};
    }
    return sums;
  }
};
static_assert(kStripsPerProducer * kStripRows == gpu::kLanes);

// By one warp. These weights depend on no routing, so memory need not idle while a block finds that.
__device__ __forceinline__ void prefetch_shared_expert(const DecodeParams& params) {
  constexpr int kPiece = 4096;
#pragma unroll
  for (const Span& weights : params.shared_weights) {
#pragma unroll 1
    for (int at = (lane_index() * gridDim.x + blockIdx.x) * kPiece; at < weights.bytes;
         at += gpu::kLanes * gridDim.x * kPiece)
      ptx::cp_async_bulk_prefetch_l2(weights.data + at, min(kPiece, weights.bytes - at));
  }
}

// Of each sixteen lanes, eight have the gates of the channels from `channel` on, and eight their ups.
__device__ __forceinline__ int own_weight_row(const gpu::Epilogue& epilogue, int channel) {
  return (channel + lane_index() % 8) * epilogue.channel_step + lane_index() / 8 % 2 * epilogue.up_offset;
}

}  // namespace ng::sm90
