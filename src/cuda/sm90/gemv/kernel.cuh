// A small FP8 GEMM in the fewest steps. A CTA owns a strip of sixteen weight rows, and each of its warps one
// or two K tiles of that. A warp's first instructions load those into registers, so the whole matrix is in
// flight at once. An SM holds some fifty such warps, and so each does as little as it can: it leaves its
// products unscaled in shared memory, and a few threads scale and add them.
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
  const uint8_t *weights, *tokens;
  int weight_pitch, token_pitch;
  int m;
  Divisor k_tiles;
  int pitch;  // floats in a row of shared memory, which has one for each K tile
  ng_format token_dtype;
  bool by_row;  // the groups of a 16-bit token share the scale of its largest value
  bool late_scales;
  const float* static_scale;
  gpu::ScaleTable scales, token_scales;
  View out, bias, add;
};

// Row 0 has the weights' scales, the next m the tokens', and then each token has sixteen of products.
extern __shared__ __align__(16) float table[];

constexpr int pitch_for(int k_tiles) { return round_up(k_tiles, 8) + 4; }  // eight rows meet no bank twice
constexpr int shared_bytes(int k_tiles, int m) { return (1 + m + m * kStripRows) * pitch_for(k_tiles) * 4; }

__device__ __forceinline__ float* token_scales_of(const Params& params, int token) {
  return table + (1 + token) * params.pitch;
}
__device__ __forceinline__ float* products_of(const Params& params, int token, int row) {
  return table + (1 + params.m + token * kStripRows + row) * params.pitch;
}

// Lane 4g + t has sixteen bytes of each half of a K tile, in weight rows g and g + 8 and in token g.
__device__ __forceinline__ int own_g() { return threadIdx.x % kLanes / 4; }
__device__ __forceinline__ int own_t() { return threadIdx.x % 4; }

struct Pieces {
  uint32_t words[8];

  template <bool kOnce>
  __device__ __forceinline__ void load(const uint8_t* k_tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* from = reinterpret_cast<const uint4*>(k_tile + 64 * half);
      reinterpret_cast<uint4*>(words)[half] = kOnce ? ptx::ld_global_once(from) : *from;
    }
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
      upper[i].template load<true>(own + i * kTileK);
      lower[i].template load<true>(own + i * kTileK + 8 * params.weight_pitch);
    }
  }

  // Its ith K tile, times the tokens.
  __device__ __forceinline__ void multiply(const Params& params, int i, const Pieces& tokens) const {
    float products[4] = {};
#pragma unroll
    for (int word = 0; word < 8; ++word)
      ptx::mma_f16(products, upper[i].widened(word), lower[i].widened(word), tokens.widened(word));
    const int token = 2 * own_t();
    float* to = products_of(params, token, own_g()) + threadIdx.x / kLanes * kDepth + i;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      if (token + at % 2 < params.m) to[(at % 2 * kStripRows + at / 2 * 8) * params.pitch] = products[at];
    }
  }
};

// Of each weight row: its late scale, and its bias.
__shared__ float2 row_terms[kStripRows];

// The few warps that do this wait for it before they ask for their weights. Those would only have queued
// meanwhile.
__device__ __forceinline__ void load_scales_and_bias(const Params& params) {
  const int thread = threadIdx.x, first_row = blockIdx.x * kStripRows;
  if (thread < params.k_tiles.value)
    table[thread] = params.late_scales
                        ? 1.0F
                        : gpu::load_scale(params.scales.address(0, first_row, thread), params.scales.dtype);
  if (const int row = blockDim.x - 1 - thread; row < kStripRows) {
    const int n = first_row + row;
    row_terms[row] = {
        params.late_scales ? gpu::load_scale(params.scales.address(0, n), params.scales.dtype) : 1.0F,
        params.bias.present() ? gpu::load_float(params.bias, n * params.bias.col_stride) : -0.0F};
  }
}

// In both of these the tokens are asked for first, or they would queue behind the weights.

__device__ __forceinline__ void copy_token_scales(const Params& params) {
  const int token = params.k_tiles.quotient(threadIdx.x), k_tile = threadIdx.x - token * params.k_tiles.value;
  if (token < params.m)
    ptx::cp_async_4(ptx::shared_address(token_scales_of(params, token) + k_tile),
                    params.token_scales.at(0, token, k_tile));
}

__device__ __forceinline__ void multiply_tokens(const Params& params, const uint8_t* own_weights,
                                                int column) {
  Pieces tokens;
  tokens.load<false>(params.tokens +
                     (min(own_g(), params.m - 1) * params.token_pitch + column + 16 * own_t()));
  copy_token_scales(params);
  load_scales_and_bias(params);
  WeightTiles<1> weights;
  weights.load(params, own_weights);
  weights.multiply(params, 0, tokens);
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
    token_scales_of(params, 0)[warp * kDepth + i] = scale;
  }
}

// The lanes share out the one token, which leaves registers for a second K tile of weights.
template <int kDepth, bool kQuantizes>
__device__ __forceinline__ void multiply_one_token(const Params& params, const uint8_t* own_weights,
                                                   int column) {
  const gpu::FixedScale fixed(kQuantizes ? params.static_scale : nullptr);
  uint2 values[kDepth];
  uint32_t bytes[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const int word = (column + i * kTileK) / 4 + threadIdx.x % kLanes;
    if constexpr (kQuantizes) values[i] = reinterpret_cast<const uint2*>(params.tokens)[word];
    if constexpr (!kQuantizes) bytes[i] = reinterpret_cast<const uint32_t*>(params.tokens)[word];
  }
  if (!kQuantizes) copy_token_scales(params);
  load_scales_and_bias(params);
  WeightTiles<kDepth> weights;
  weights.load(params, own_weights);
  if constexpr (kQuantizes) quantize(bytes, values, params, fixed);
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    Pieces token;
#pragma unroll
    for (int word = 0; word < 8; ++word)
      token.words[word] = __shfl_sync(kWholeWarp, bytes[i], word / 4 * 16 + 4 * own_t() + word % 4);
    weights.multiply(params, i, token);
  }
}

// By the whole CTA. Its first threads have an output each.
__device__ __forceinline__ void add_up_and_store(const Params& params) {
  const int token = threadIdx.x / kStripRows, row = threadIdx.x % kStripRows,
            n = blockIdx.x * kStripRows + row;
  float added = -0.0F;
  int64_t offset = 0;
  if (token < params.m) {
    if (params.add.present()) added = gpu::load_float(params.add, params.add.offset(0, token, n));
    offset = token * params.out.row_stride + n;
  }
  ptx::cp_async_wait_all();
  __syncthreads();
  if (token >= params.m) return;

  const auto four_of = [](const float* row, int k_tile) {
    return *reinterpret_cast<const float4*>(row + k_tile);
  };
  float4 sums{};
#pragma unroll 4
  for (int k_tile = 0; k_tile < params.k_tiles.value; k_tile += 4) {
    const float4 products = four_of(products_of(params, token, row), k_tile),
                 weights = four_of(table, k_tile), tokens = four_of(token_scales_of(params, token), k_tile);
    sums = {fmaf(products.x, weights.x * tokens.x, sums.x), fmaf(products.y, weights.y * tokens.y, sums.y),
            fmaf(products.z, weights.z * tokens.z, sums.z), fmaf(products.w, weights.w * tokens.w, sums.w)};
  }
  const float sum = (sums.x + sums.y) + (sums.z + sums.w);
  gpu::store_floats(params.out.data, offset, {fmaf(sum, row_terms[row].x, row_terms[row].y) + added},
                    params.out.dtype);
}

enum class Tokens { kOne, kOneToQuantize, kSeveral };

template <int kDepth, Tokens kTokens>
__global__ void __maxnreg__(gemv_registers(kDepth)) kernel(const __grid_constant__ Params params) {
  const int column = threadIdx.x / kLanes * kDepth * kTileK;
  const uint8_t* own_weights = params.weights +
                               int64_t{params.weight_pitch} * (blockIdx.x * kStripRows + own_g()) +
                               (column + 16 * own_t());
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if constexpr (kTokens == Tokens::kSeveral) {
    multiply_tokens(params, own_weights, column);
  } else {
    multiply_one_token<kDepth, kTokens == Tokens::kOneToQuantize>(params, own_weights, column);
  }
  add_up_and_store(params);
}

}  // namespace ng::sm90::gemv
