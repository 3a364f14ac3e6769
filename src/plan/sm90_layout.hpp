// Sizes that the Hopper kernels and their plans must agree on.
#pragma once

#include "plan/kernel_kind.hpp"
#include "plan/tiles.hpp"

namespace ng::sm90 {

inline constexpr int kSmallTileM = 64;  // the most rows that one warpgroup's wgmma can have as its M
inline constexpr int kMaxTileM = 144;   // what the accumulator registers hold
inline constexpr int kTallTileM = 256;  // the same, beside 128 weight rows
inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerWarps = 4;
inline constexpr int kCtaWarps = kConsumerWarps + kProducerWarps;
inline constexpr int kCtaThreads = kCtaWarps * 32;
inline constexpr int kSwizzleBytes = 1024;
inline constexpr int kStripRows = 16;     // of weights, that a warp multiplies at once
inline constexpr int kCtaReserve = 1024;  // shared memory that CUDA takes for each CTA

// ---- The pipeline of the GEMM and MoE kernels

inline constexpr int kMinStages = 3;
inline constexpr int kMaxStages = 12;
inline constexpr int kPipelineBytes = 256;  // its barriers, with which shared memory starts
inline constexpr int kScaleBatch = 4;       // K tiles whose scales are loaded at once
inline constexpr int kScaleSlots = 3;       // batches in shared memory
inline constexpr int kUnitRows = 16;  // weight rows that share a scale in a stage, unless each has its own
inline constexpr int kRoundBytes = 20992;  // of a stage, that a swap-AB tile's activations pass through

// Whether each weight row has a scale of its own for each K tile.
constexpr bool promotes_by_row(const Weights& weights) {
  return !weights.has_late_scales() && weights.has_row_scales();
}

// Whether long rows start anywhere within a cache line.
constexpr bool straddles_fetches(const Weights& weights) {
  return weights.cols > kConsumerWarps * kTileK && bytes_of(weights.dtype, weights.row_stride) % 128 != 0;
}

// The bytes of a group-scaled row's scales that are copied at once: a batch's, or two where that is so
// little.
NG_HOST_DEVICE constexpr int scale_span(int bytes_in_k_tile) {
  return kScaleBatch * bytes_in_k_tile < 16 ? 16 : kScaleBatch * bytes_in_k_tile;
}

// The bytes that a row of a table has in a batch. There is room for a skew, unless each span lies in whole
// pieces of 16 bytes, or in one. `split`: a CTA may start at any K tile.
inline int group_pitch(const Weights& weights, const Scales& table, bool split) {
  const int64_t in_k_tile = bytes_of(table.dtype, scales_in_k_tile(weights.format));
  const int64_t starts = reinterpret_cast<intptr_t>(table.data) |
                         bytes_of(table.dtype, table.row_stride | table.group_stride) |
                         (split ? in_k_tile : 0) | 16;
  const int64_t alignment = starts & -starts;
  const bool fits = alignment == 16 || in_k_tile * ceil_div(weights.cols, kTileK) <= alignment;
  return scale_span(static_cast<int>(in_k_tile)) + (fits ? 0 : 16);
}

// The same for a unit of weight rows.
struct Pitches {
  int scales = 0, zeros = 0;

  // Makes room for these weights too.
  Pitches& hold(const Weights& weights, KernelKind kind, bool split) {
    const bool as_stored = is_group_scaled(kind.format) && !weights.has_late_scales();
    scales = std::max(scales, as_stored ? group_pitch(weights, weights.scales, split) : kScaleBatch * 4);
    if (weights.zeros) zeros = std::max(zeros, group_pitch(weights, *weights.zeros, split));
    return *this;
  }
};

// A stage is one K tile: weights, then one or two panels of tokens. A batch of scales has any zero points and
// then the scales of each unit of weight rows, last unit first, then four floats for each e4m3 token. Offsets
// are from the start of shared memory.
struct StageLayout {
  int stages;
  int first_stage, stage_bytes;
  int first_scales, batch_bytes;
  int first_token_scale;
  int unit_shift;  // log2 of the rows in a unit
  int scale_pitch;
  int end;
  int zero_pitch, panel_sixteenths;
};

// `gated`: store_hidden borrows a stage.
constexpr StageLayout stage_layout(int start, int stages, const Weights& weights, KernelKind kind,
                                   Pitches pitches, int tile_m, int tile_n, bool gated) {
  StageLayout layout{};
  layout.stages = stages;
  layout.first_stage = round_up(start, kSwizzleBytes);
  layout.panel_sixteenths = tile_m * kTokenBytes / 16;
  const int bytes = tile_n * row_bytes_of(kind.format) + tile_m * kTokenBytes * (kind.weight_only() ? 2 : 1);
  const int borrowed = !gated ? 0 : tile_m > kStepM ? kRoundBytes : kRoundBytes / 2;
  layout.stage_bytes = round_up(std::max(bytes, borrowed), kSwizzleBytes);
  layout.first_scales = layout.first_stage + stages * layout.stage_bytes;
  layout.unit_shift = kind.weight_only() || promotes_by_row(weights) ? 0 : 4;
  layout.scale_pitch = pitches.scales;
  layout.zero_pitch = pitches.zeros;
  const int weight_bytes = (tile_n >> layout.unit_shift) * (pitches.scales + pitches.zeros);
  layout.first_token_scale = layout.first_scales + weight_bytes;
  // The loop for decoded weights reads the scales of all the rows that its registers hold.
  const int held = tile_m > kSmallTileM ? std::max(tile_m, kMaxTileM)
                   : tile_m > kStepM    ? kSmallTileM
                                        : kStepM;
  const int tokens = kind.weight_only() ? 0 : needs_decoding(kind.format) ? held : tile_m;
  layout.batch_bytes = weight_bytes + tokens * kScaleBatch * 4;
  layout.end = layout.first_scales + kScaleSlots * layout.batch_bytes;
  return layout;
}

// ---- The GEMM kernel. Shared memory: the control block, a spare chunk for each consumer warp, the pipeline,
// the late scales, then the group table.

inline constexpr int kGemmControlBytes = 1024;
inline constexpr int kAtStart = 1 << 20;  // as a pdl_trigger
inline constexpr int kTicketBytes = 256;  // of the workspace
inline constexpr int kLateSlots = 2;
inline constexpr int kChunkRowBytes = 128;
inline constexpr int kChunkBytes = 16 * kChunkRowBytes;  // of a warp's output, on its way to memory

// Of a slot, in a kernel whose tiles have up to `rows`.
NG_HOST_DEVICE constexpr int late_bytes(int rows) {
  return (2 * kMaxTileN + (rows > kMaxTileM ? rows : kMaxTileM)) * 4;
}

// Whether there are scales to apply after the last K tile, or a bias.
constexpr bool has_late_step(const GemmProblem& problem) {
  const bool of_tokens = !problem.weight_only() && !scales_vary_along_k(problem.a);
  return of_tokens || problem.b.has_late_scales() || problem.b.global_scales || problem.bias.present();
}

struct GemmLayout {
  StageLayout stages;
  int first_late_scales;
  int group_table;
  int end;
};

// ---- The MoE kernel. Shared memory: the control block, the pipeline, the expert table, then any biases.

inline constexpr int kMoeControlBytes = 11264;
inline constexpr int kMoeJobs = 6;  // that a CTA knows of at once
inline constexpr int kMaxCombineStages = 4;
inline constexpr int kExpertOutputBytes = kMaxTileN * 2;  // one pair's bf16 share of a down tile
inline constexpr int kMaxStagePairs = 64;                 // in a stage of the combine

// Those of a combine ticket's pairs that have an expert, in order.
// NOLINTBEGIN(modernize-avoid-c-arrays): device code reads it
struct alignas(16) LivePairs {
  static constexpr int kMost = kMaxCombineStages * kMaxStagePairs;
  static_assert(kMost <= 256);
  float weights[kMost];
  uint8_t before_token[kMost + 1];  // modulo 256, which is more than a stage holds
  int count;
  int first_rank;  // among the pass's live pairs, which only the sort knows

  [[nodiscard]] NG_HOST_DEVICE int between(int first_token, int end_token) const {
    return (before_token[end_token] - before_token[first_token]) & 0xFF;
  }
};
// NOLINTEND(modernize-avoid-c-arrays)

// Whether a layer's weight scales wait for the last K tile. A stage has no room for a scale of each FP8 row,
// while one for a whole expert costs nothing there.
inline bool has_late_scales(const Experts& experts) {
  return experts.down.has_late_scales() &&
         (experts.gate_up.has_row_scales() || experts.down.has_row_scales());
}

// ---- The decode kernels

inline constexpr int kMaxDecodeTokens = 16;
inline constexpr int kMaxDecodePairs = 128;
inline constexpr int kMaxDecodeKTiles = 128;  // in a token
inline constexpr int kMaxDownStrips = 4;      // across a down CTA's share of N
inline constexpr int kMinStripStages = 3;
inline constexpr int kMaxStripStages = 16;
inline constexpr int kStripControlBytes = 5120;

// Of a row in a stage: the words that hold its scales, and those of its zero points or its global scale.
constexpr int strip_scale_bytes(KernelKind kind) { return 4 * least(scales_in_k_tile(kind.format), 4); }
constexpr int strip_second_bytes(KernelKind kind) {
  return kind.weight_only() && (info_of(kind.format).zero_point || info_of(kind.format).global_scale) ? 8 : 0;
}

// A row also has its weights, and a byte for the skews of those words.
constexpr int strip_stage_bytes(KernelKind kind) {
  return kConsumerWarps * kStripRows *
         (row_bytes_of(kind.format) + strip_scale_bytes(kind) + strip_second_bytes(kind) + 1);
}

// Of one K tile.
constexpr int vector_bytes(KernelKind kind) { return kTokenBytes * (kind.weight_only() ? 2 : 1); }
constexpr int down_vector_bytes(KernelKind kind) { return 2 * 32 * vector_bytes(kind); }

constexpr int pair_up_shared_bytes(KernelKind kind, int hidden, int stages) {
  return kStripControlBytes + round_up(ceil_div(hidden, kTileK), kConsumerWarps) * vector_bytes(kind) +
         stages * strip_stage_bytes(kind);
}

// The warps' sums meet in the stages, which are never smaller than kDownSumBytes.
inline constexpr int kDownSumBytes = 36864;

constexpr int pair_down_shared_bytes(KernelKind kind, int stages) {
  return kStripControlBytes + down_vector_bytes(kind) +
         std::max(stages * strip_stage_bytes(kind), kDownSumBytes);
}

// Of sm90-experts. Shared memory: the control block, a tile's vectors, their scales, then the stages.
inline constexpr int kExpertTileM = 8;
inline constexpr int kExpertTileChannels = 32;  // of an up tile, whose stages hold two K tiles
inline constexpr int kMaxSortedPairs = 256;
inline constexpr int kExpertControlBytes = 7168;

// Up has twice the consumers' number of warps for its tokens.
NG_HOST_DEVICE constexpr int quantizer_warps(bool up) { return (up ? 2 : 1) * kConsumerWarps; }
NG_HOST_DEVICE constexpr int expert_threads(bool up) { return (quantizer_warps(up) + kProducerWarps) * 32; }

NG_HOST_DEVICE constexpr int expert_first_scale(KernelKind kind, int k_tiles) {
  return kExpertControlBytes + round_up(k_tiles, 2) * kExpertTileM * vector_bytes(kind);
}

NG_HOST_DEVICE constexpr int expert_first_stage(KernelKind kind, int k_tiles) {
  return expert_first_scale(kind, k_tiles) + round_up(k_tiles * kExpertTileM * 4, kSwizzleBytes);
}

constexpr int expert_shared_bytes(KernelKind kind, int k, int stages) {
  return expert_first_stage(kind, ceil_div(k, kTileK)) + stages * strip_stage_bytes(kind);
}

}  // namespace ng::sm90
