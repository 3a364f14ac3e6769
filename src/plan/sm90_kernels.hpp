// Hopper's kernels. The planners choose among these rows and refuse what none serves; src/cuda/sm90 compiles,
// loads and launches exactly these.
#pragma once

#include <algorithm>
#include <array>

#include "plan/kernel_kind.hpp"
#include "plan/tiles.hpp"

namespace ng::sm90 {

enum class Family {
  kSmallM,     // GEMMs with few rows; a CTA can leave half of its SM to the stream's next kernel
  kLargeM,     // GEMMs in tiles of exactly 128 rows
  kVariableM,  // GEMMs in which the device chooses each tile's height
  kMoe,        // a whole layer, in such tiles
  kDecodeUp,   // the two kernels of a layer in decode
  kDecodeDown,
};

constexpr bool is_gemm(Family family) { return family < Family::kMoe; }

enum Feature : unsigned {
  kSplitK = 1,
  kMulticast = 2,
  kGated = 4,
  kRowScales = 8,    // takes a weight scale for each row and K tile
  kUnpromoted = 16,  // leaves the accumulators in the tensor core for all of K
  kEveryLoop =
      32,  // spends build time on a main loop for every 16 rows, and on ones for constant token scales
  kTransposed = 64,  // stores its result transposed, for a GEMM whose operands have been swapped
};

struct Kernel {
  WeightFormat format;
  MmaType mma;
  Family family;
  int tile_n;
  std::array<int, 6> tile_m;  // what a plan may ask for, rising, or sm90-pairs' most tokens; then 0
  unsigned features;
  int stages;  // the most that pay

  [[nodiscard]] constexpr KernelKind kind() const { return {format, mma}; }
  [[nodiscard]] constexpr bool has(Feature feature) const { return (features & feature) != 0; }
  [[nodiscard]] constexpr int max_tile_m() const { return *std::max_element(tile_m.begin(), tile_m.end()); }
};

inline constexpr auto kKernels = [] {
  using enum WeightFormat;
  using enum Family;
  constexpr MmaType kE4m3 = MmaType::kE4m3, kBf16 = MmaType::kBfloat16, kFp16 = MmaType::kFloat16;
  // clang-format off
  return std::to_array<Kernel>({
      // format   MMA    family       N    M                           features                            stages
      {kFp8,      kE4m3, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales,               8},
      {kFp8,      kE4m3, kLargeM,     64,  {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     96,  {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     128, {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     160, {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     192, {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     256, {128},                      kSplitK | kMulticast,               8},
      {kFp8,      kE4m3, kLargeM,     128, {128},                      kSplitK | kMulticast | kUnpromoted, 8},
      {kFp8,      kE4m3, kLargeM,     192, {128},                      kSplitK | kMulticast | kUnpromoted, 8},
      {kFp8,      kE4m3, kLargeM,     256, {128},                      kSplitK | kMulticast | kUnpromoted, 8},
      {kFp8,      kE4m3, kLargeM,     256, {128},                      kMulticast | kTransposed,           8},
      {kFp8,      kE4m3, kVariableM,  256, {16, 32, 64, 144},          kGated,                             8},
      {kFp8,      kE4m3, kMoe,        256, {16, 32, 48, 64, 144},      kGated,                             4},
      {kFp8,      kE4m3, kDecodeUp,   16,  {16},                       kGated | kRowScales,                5},
      {kFp8,      kE4m3, kDecodeDown, 16,  {16},                       kRowScales,                         7},

      {kInt4G128, kE4m3, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales | kEveryLoop,  12},
      {kInt4G128, kE4m3, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kInt4G128, kE4m3, kVariableM,  256, {16, 32, 64, 128, 144},     kGated | kRowScales | kEveryLoop,   12},
      {kInt4G128, kE4m3, kMoe,        256, {16, 32, 48, 64, 128, 144}, kGated | kRowScales | kEveryLoop,   8},
      {kInt4G128, kE4m3, kDecodeUp,   16,  {16},                       kGated | kRowScales,                6},
      {kInt4G128, kE4m3, kDecodeDown, 16,  {16},                       kRowScales,                         16},

      {kInt4G64,  kE4m3, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales,               12},
      {kInt4G64,  kE4m3, kVariableM,  256, {16, 32, 64, 128},          kGated | kRowScales,                12},
      {kInt4G64,  kE4m3, kMoe,        256, {16, 32, 48, 64, 128},      kGated | kRowScales,                8},
      {kInt4G64,  kE4m3, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kInt4G64,  kE4m3, kDecodeDown, 16,  {8},                        kRowScales,                         14},

      {kInt4G32,  kE4m3, kSmallM,     128, {16, 32},                   kSplitK | kRowScales | kEveryLoop,  12},
      {kInt4G32,  kE4m3, kVariableM,  256, {16, 32, 64, 96},           kGated | kRowScales | kEveryLoop,   12},
      {kInt4G32,  kE4m3, kMoe,        256, {16, 32, 48, 64, 96},       kGated | kRowScales | kEveryLoop,   8},
      {kInt4G32,  kE4m3, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kInt4G32,  kE4m3, kDecodeDown, 16,  {8},                        kRowScales,                         12},

      {kMxfp8,    kE4m3, kSmallM,     128, {16, 32},                   kSplitK | kRowScales,               8},
      {kMxfp8,    kE4m3, kVariableM,  256, {16, 32, 64, 96},           kGated | kRowScales,                8},
      {kMxfp8,    kE4m3, kMoe,        256, {16, 32, 48, 64, 96},       kGated | kRowScales,                4},
      {kMxfp8,    kE4m3, kDecodeUp,   16,  {8},                        kGated | kRowScales,                4},
      {kMxfp8,    kE4m3, kDecodeDown, 16,  {8},                        kRowScales,                         7},

      {kMxfp4,    kE4m3, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales | kEveryLoop,  12},
      {kMxfp4,    kE4m3, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kMxfp4,    kE4m3, kVariableM,  128, {128, 256},                 kSplitK | kRowScales | kUnpromoted, 8},
      {kMxfp4,    kE4m3, kVariableM,  256, {16, 32, 64, 128, 144},     kGated | kRowScales | kEveryLoop,   12},
      {kMxfp4,    kE4m3, kVariableM,  256, {16, 32, 64, 128, 144},     kRowScales | kUnpromoted,           12},
      {kMxfp4,    kE4m3, kMoe,        256, {16, 32, 48, 64, 128, 144}, kGated | kRowScales | kEveryLoop,   8},
      {kMxfp4,    kE4m3, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kMxfp4,    kE4m3, kDecodeDown, 16,  {8},                        kRowScales,                         12},

      {kInt4G32,  kBf16, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales | kEveryLoop,  12},
      {kInt4G32,  kBf16, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kInt4G32,  kBf16, kVariableM,  256, {16, 32, 64, 96, 128, 144}, kGated | kRowScales | kEveryLoop,   12},
      {kInt4G32,  kBf16, kMoe,        256, {16, 32, 48, 64, 96, 144},  kGated | kRowScales | kEveryLoop,   8},
      {kInt4G32,  kBf16, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kInt4G32,  kBf16, kDecodeDown, 16,  {8},                        kRowScales,                         10},

      {kInt4G32,  kFp16, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales,               12},
      {kInt4G32,  kFp16, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kInt4G32,  kFp16, kVariableM,  256, {16, 32, 64, 96, 128, 144}, kGated | kRowScales,                12},
      {kInt4G32,  kFp16, kMoe,        256, {16, 32, 48, 64, 96, 144},  kGated | kRowScales,                8},
      {kInt4G32,  kFp16, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},

      {kMxfp4,    kBf16, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales | kEveryLoop,  12},
      {kMxfp4,    kBf16, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kMxfp4,    kBf16, kVariableM,  256, {16, 32, 64, 96, 128, 144}, kGated | kRowScales | kEveryLoop,   12},
      {kMxfp4,    kBf16, kMoe,        256, {16, 32, 48, 64, 96, 144},  kGated | kRowScales | kEveryLoop,   8},
      {kMxfp4,    kBf16, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kMxfp4,    kBf16, kDecodeDown, 16,  {8},                        kRowScales,                         10},

      {kNvfp4,    kBf16, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales | kEveryLoop,  12},
      {kNvfp4,    kBf16, kVariableM,  128, {128, 256},                 kSplitK | kRowScales,               8},
      {kNvfp4,    kBf16, kVariableM,  256, {16, 32, 64, 96, 128, 144}, kGated | kRowScales | kEveryLoop,   12},
      {kNvfp4,    kBf16, kMoe,        256, {16, 32, 48, 64, 96, 144},  kGated | kRowScales | kEveryLoop,   8},
      {kNvfp4,    kBf16, kDecodeUp,   16,  {8},                        kGated | kRowScales,                6},
      {kNvfp4,    kBf16, kDecodeDown, 16,  {8},                        kRowScales,                         10},

      {kMxfp8,    kBf16, kSmallM,     128, {16, 32, 64},               kSplitK | kRowScales,               8},
      {kMxfp8,    kBf16, kVariableM,  128, {128},                      kSplitK | kRowScales,               8},
      {kMxfp8,    kBf16, kVariableM,  256, {16, 32, 64, 96},           kGated | kRowScales,                8},
      {kMxfp8,    kBf16, kMoe,        256, {16, 32, 48, 64, 96},       kGated | kRowScales,                4},
      {kMxfp8,    kBf16, kDecodeUp,   16,  {8},                        kGated | kRowScales,                4},
      {kMxfp8,    kBf16, kDecodeDown, 16,  {8},                        kRowScales,                         6},
  });
  // clang-format on
}();

// The first of a family, or null.
constexpr const Kernel* find_kernel(KernelKind kind, Family family) {
  for (const Kernel& kernel : kKernels) {
    if (kernel.kind() == kind && kernel.family == family) return &kernel;
  }
  return nullptr;
}

constexpr bool may_be_inexact(const Options& options) {
  return options.fast_accumulate && !options.batch_invariant;
}

// Whether these kernels serve a weight-only call. They round each weight times its scale. In fp16 that must
// be an fp16 number, as it is where both were made from one. Zero points can leave a group's weights far from
// centred, and their rounding then too large beside the sum.
constexpr bool has_kernels(KernelKind kind, const Weights& weights, const Options& options) {
  return find_kernel(kind, Family::kVariableM) != nullptr &&
         (kind.mma != MmaType::kFloat16 || weights.scales.dtype == NG_FLOAT16) &&
         (!weights.zeros || may_be_inexact(options));
}

// Whether a weight times its scale can have more bits than bf16.
constexpr bool is_rounded(const Weights& weights) {
  return !weights.has_late_scales() && weights.scales.dtype != NG_E8M0 && weights.scales.dtype != NG_E4M3;
}

// In a narrow layer a few terms can be most of a row, so the roundings of its weights do not average out.
inline bool is_accurate_enough(const Experts& layer, const Options& options) {
  constexpr int kLeastHidden = 1024, kLeastIntermediate = 256;
  return (layer.hidden() >= kLeastHidden && layer.intermediate() >= kLeastIntermediate) ||
         !(is_rounded(layer.gate_up) || is_rounded(layer.down)) || may_be_inexact(options);
}

// Whether the tiles fold the scales into the weights' exponents.
constexpr bool folds_scales(KernelKind kind) {
  return kind == KernelKind{WeightFormat::kMxfp4, MmaType::kE4m3};
}

// Whether they take their tokens in fragment order (cuda/parts/fragment_order.cuh). A layer writes its
// tokens anyway, while a GEMM needs a kernel for that.
constexpr bool takes_fragment_order(KernelKind kind, Family family) {
  return folds_scales(kind) || (kind.weight_only() && info_of(kind.format).bits < 8 && !is_gemm(family));
}

static_assert(std::all_of(kKernels.begin(), kKernels.end(), [](const Kernel& kernel) {
  return info_of(kernel.format).mma_types.has(kernel.mma);
}));

}  // namespace ng::sm90
