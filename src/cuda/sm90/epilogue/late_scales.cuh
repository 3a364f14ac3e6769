// Scales that do not vary along K, and the bias: a producer brings a tile's to shared memory, and the
// consumers apply them after the last K tile.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/sm90/gemm_params.hpp"
#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/operands.cuh"

namespace ng::sm90 {

// FP32 comes asynchronously. An operand whose scales promotion has applied gets a one.
__device__ __forceinline__ void copy_late_scale(float& to, bool late, const gpu::ScaleTable& table, int group,
                                                int row) {
  if (!late) {
    to = 1.0F;
  } else if (table.dtype == NG_FLOAT32) {
    ptx::cp_async_4(ptx::shared_address(&to), table.at(group, row));
  } else {
    to = gpu::load_scale(table.address(group, row), table.dtype);
  }
}

template <int kTileN, int kInFlight>
__device__ __forceinline__ void copy_bias(float* to, const gpu::Epilogue& epilogue, const WeightRows& rows) {
#pragma unroll 1
  for (int first = lane_index(); first < kTileN; first += kInFlight * gpu::kLanes) {
    gpu::StoredBias biases[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (epilogue.bias != nullptr) biases[i].load(epilogue, rows.group, rows.at(first + i * gpu::kLanes));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) to[first + i * gpu::kLanes] = biases[i].value(epilogue);
  }
}

template <class Config>
__device__ __forceinline__ bool has_late_scales(const gpu::Gemm& gemm) {
  constexpr FormatInfo kInfo = info_of(Config::kFormat);
  constexpr bool kMay = Config::kWeightOnly ? kInfo.global_scale || kInfo.bits == 8 : !Config::kGroupScaled;
  return kMay && gemm.epilogue.late_weight_scales;
}

struct LateWeightScales {
  float weights[kMaxTileN];

  template <class Config>
  __device__ __forceinline__ void load(const gpu::Gemm& gemm, const WeightRows& rows) {
#pragma unroll 1
    for (int n = lane_index(); n < Config::kTileN; n += gpu::kLanes)
      copy_late_scale(weights[n], has_late_scales<Config>(gemm),
                      Config::kWeightOnly ? gemm.global_scales : gemm.weight_scales, rows.group, rows.at(n));
  }

  template <class Tile>
  __device__ __forceinline__ void apply(Tile& tile) const {
    transform(tile, [&](float sum, int n, int) { return sum * weights[n]; });
  }
};

struct alignas(16) LateScales : LateWeightScales {
  float bias[kMaxTileN], tokens[kTallTileM];  // a slot ends after the tokens that its kernel can have

  template <class Config>
  __device__ __forceinline__ void load(const gpu::Gemm& gemm, const WeightRows& rows, const TileRows& tile) {
    const gpu::Epilogue& epilogue = gemm.epilogue;
    LateWeightScales::load<Config>(gemm, rows);
#pragma unroll 1
    for (int m = lane_index(); m < tile.rows; m += gpu::kLanes)
      copy_late_scale(tokens[m], epilogue.late_token_scales, gemm.token_scales, tile.token_group,
                      tile.first_row + m);
    copy_bias<Config::kTileN, 2>(bias, epilogue, rows);
  }

  // `by_token`: there is no bias, and every weight row has the same scale.
  template <class Tile>
  __device__ __forceinline__ void apply(Tile& tile, bool by_token) const {
    if (by_token) {
      const float scale = weights[0];
      transform(tile, [&](float sum, int, int m) { return fmaf(sum, scale * tokens[m], 0.0F); });
    } else {
      transform(tile, [&](float sum, int n, int m) { return fmaf(sum, weights[n] * tokens[m], bias[n]); });
    }
  }
};
static_assert(sizeof(LateScales) == late_bytes(kTallTileM));

}  // namespace ng::sm90
