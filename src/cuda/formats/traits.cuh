// What device code knows of a weight format. Each format's header specialises Traits, and every kernel of
// both back ends is a template on it:
//
//   uint4 read16(const uint8_t* stored)   sixteen neighbours along K, from shared memory, as e4m3
//   uint32_t decode4(uint32_t stored)     the lowest four as e4m3, for 4-bit weights
#pragma once

#include "plan/tiles.hpp"

namespace ng::gpu {

template <WeightFormat kWeights>
struct Sizes {
  static constexpr WeightFormat kFormat = kWeights;
  static constexpr MmaType kMma = MmaType::kE4m3;
  static constexpr int kRowBytes = row_bytes_of(kWeights);
  static constexpr int kGroupK = group_k_of(kWeights);
  static constexpr int kScalesInKTile = scales_in_k_tile(kWeights);
  static constexpr bool kGroupScaled = is_group_scaled(kWeights);
  static constexpr bool kNeedsDecoding = needs_decoding(kWeights);
};

template <WeightFormat kWeights>
struct Traits;

}  // namespace ng::gpu
