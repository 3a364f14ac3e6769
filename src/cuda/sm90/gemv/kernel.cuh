// An FP8 linear layer for one token, in the fewest steps. A CTA owns a strip of sixteen weight rows, and each
// of its warps one or two K tiles of that. A warp's first instructions load those into registers, so the
// whole matrix is in flight at once, and it quantises its own part of the token meanwhile. An SM holds some
// fifty such warps, and so each does as little as it can: it leaves its products unscaled in shared memory,
// and a few threads scale and add them.
//
// Hopper's mma.sync has no FP8, so both operands are widened to fp16, which is exact.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "plan/sm90_gemv_plan.hpp"

namespace ng::sm90::gemv {

using gpu::kLanes;
using gpu::kWholeWarp;

// Each line is a cache miss, so they come in order of use.
struct Params {
  const uint8_t *weights, *token;
  int weight_pitch, k_tiles;
  ng_format token_dtype;
  bool by_row;  // the token's groups share the scale of its largest value
  bool late_scales;
  const float* static_scale;
  gpu::ScaleTable scales;
  View out, bias, add;
};

// For each K tile. The padding keeps eight rows from meeting a bank twice.
using Row = float[2 * kGemvWarps + 4];
__shared__ __align__(16) Row weight_scales, token_scales, products[kStripRows];

// Lane 4g + t has sixteen bytes of each half of a K tile, in weight rows g and g + 8 and in the token.
__device__ __forceinline__ int own_g() { return threadIdx.x % kLanes / 4; }
__device__ __forceinline__ int own_t() { return threadIdx.x % 4; }

struct Pieces {
  uint32_t words[8];

  __device__ __forceinline__ void load(const uint8_t* k_tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      reinterpret_cast<uint4*>(words)[half] =
          ptx::ld_global_once(reinterpret_cast<const uint4*>(k_tile + 64 * half));
  }

  __device__ __forceinline__ uint2 widened(int i) const {
    const auto two = [](uint32_t bytes) {
      const __half2_raw pair =
          __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(bytes), __NV_E4M3);
      return reinterpret_cast<const uint32_t&>(pair);
    };
    return {two(words[i]), two(words[i] >> 16)};
  }
};

template <int kDepth>
struct WeightTiles {
  Pieces upper[kDepth], lower[kDepth];

  __device__ __forceinline__ void load(const Params& params, const uint8_t* own) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      upper[i].load(own + i * kTileK);
      lower[i].load(own + i * kTileK + 8 * params.weight_pitch);
    }
  }

  // Its ith K tile, times the token, of which each lane has four bytes.
  __device__ __forceinline__ void multiply(int i, uint32_t own_bytes) const {
    Pieces token;
#pragma unroll
    for (int word = 0; word < 8; ++word)
      token.words[word] = __shfl_sync(kWholeWarp, own_bytes, word / 4 * 16 + 4 * own_t() + word % 4);
    float sums[4] = {};
#pragma unroll
    for (int word = 0; word < 8; ++word)
      ptx::mma_f16(sums, upper[i].widened(word), lower[i].widened(word), token.widened(word));
    if (own_t() < 2)
      products[own_g() + 8 * own_t()][threadIdx.x / kLanes * kDepth + i] = own_t() == 0 ? sums[0] : sums[2];
  }
};

// Of each weight row: its late scale, and its bias.
__shared__ float2 row_terms[kStripRows];

// The few warps that do this wait for it before they ask for their weights. Those would only have queued
// meanwhile.
__device__ __forceinline__ void load_scales_and_bias(const Params& params) {
  const int thread = threadIdx.x, first_row = blockIdx.x * kStripRows;
  if (thread < params.k_tiles)
    weight_scales[thread] = params.late_scales ? 1.0F
                                               : gpu::load_scale(params.scales.address(0, first_row, thread),
                                                                 params.scales.dtype);
  if (const int row = blockDim.x - 1 - thread; row < kStripRows) {
    const int n = first_row + row;
    row_terms[row] = {
        params.late_scales ? gpu::load_scale(params.scales.address(0, n), params.scales.dtype) : 1.0F,
        params.bias.present() ? gpu::load_float(params.bias, n * params.bias.col_stride) : -0.0F};
  }
}

// A lane has four of each K tile's values. Magnitudes order as their bits do, with NaN above infinity.
template <int kDepth>
__device__ __forceinline__ void quantize(uint32_t (&bytes)[kDepth], const uint2 (&values)[kDepth],
                                         const Params& params, gpu::FixedScale fixed) {
  __shared__ uint32_t warp_magnitudes[kGemvWarps];
  const int warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  uint32_t largest[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const uint32_t two = __vmaxu2(values[i].x & 0x7FFF7FFF, values[i].y & 0x7FFF7FFF);
    largest[i] = __reduce_max_sync(kWholeWarp, max(two >> 16, two & 0xFFFF));
  }
  if (params.by_row) {
    warp_magnitudes[warp] = max(largest[0], largest[kDepth - 1]);
    __syncthreads();
    largest[0] = largest[kDepth - 1] =
        __reduce_max_sync(kWholeWarp, lane < blockDim.x / kLanes ? warp_magnitudes[lane] : 0);
  }
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const float scale = fixed.or_from(gpu::unpack_pair(largest[i], params.token_dtype).x);
    const float2 low = gpu::unpack_pair(values[i].x, params.token_dtype),
                 high = gpu::unpack_pair(values[i].y, params.token_dtype);
    const float four[] = {low.x, low.y, high.x, high.y};
    bytes[i] = gpu::pack_e4m3(four, gpu::inverse_of(scale));
    token_scales[warp * kDepth + i] = scale;
  }
}

// By the whole CTA. Its first threads have an output each.
__device__ __forceinline__ void add_up_and_store(const Params& params) {
  const int row = threadIdx.x, n = blockIdx.x * kStripRows + row;
  const float added = row < kStripRows && params.add.present()
                          ? gpu::load_float(params.add, n * params.add.col_stride)
                          : -0.0F;
  __syncthreads();
  if (row >= kStripRows) return;

  const auto four_of = [](const Row& values, int k_tile) {
    return *reinterpret_cast<const float4*>(values + k_tile);
  };
  float4 sums{};
#pragma unroll 4
  for (int k_tile = 0; k_tile < params.k_tiles; k_tile += 4) {
    const float4 own = four_of(products[row], k_tile), weights = four_of(weight_scales, k_tile),
                 token = four_of(token_scales, k_tile);
    sums = {fmaf(own.x, weights.x * token.x, sums.x), fmaf(own.y, weights.y * token.y, sums.y),
            fmaf(own.z, weights.z * token.z, sums.z), fmaf(own.w, weights.w * token.w, sums.w)};
  }
  const float sum = (sums.x + sums.y) + (sums.z + sums.w);
  gpu::store_floats(params.out.data, n, {fmaf(sum, row_terms[row].x, row_terms[row].y) + added},
                    params.out.dtype);
}

template <int kDepth>
__global__ void __maxnreg__(gemv_registers(kDepth)) kernel(const __grid_constant__ Params params) {
  const int column = threadIdx.x / kLanes * kDepth * kTileK;
  const uint8_t* own_weights = params.weights +
                               int64_t{params.weight_pitch} * (blockIdx.x * kStripRows + own_g()) +
                               (column + 16 * own_t());
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  // The token is asked for first, or it would queue behind the weights.
  const gpu::FixedScale fixed(params.static_scale);
  uint2 values[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i)
    values[i] =
        reinterpret_cast<const uint2*>(params.token)[(column + i * kTileK) / 4 + threadIdx.x % kLanes];
  load_scales_and_bias(params);
  WeightTiles<kDepth> weights;
  weights.load(params, own_weights);

  uint32_t bytes[kDepth];
  quantize(bytes, values, params, fixed);
#pragma unroll
  for (int i = 0; i < kDepth; ++i) weights.multiply(i, bytes[i]);
  add_up_and_store(params);
}

}  // namespace ng::sm90::gemv
