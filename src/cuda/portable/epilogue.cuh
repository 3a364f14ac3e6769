// What becomes of a tile's accumulators. A thread stores four neighbours of a row, and eight lanes fill whole
// sectors.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/portable/tile.cuh"
#include "cuda/ptx/barrier.cuh"

namespace ng::portable {

// Of the thread's four accumulators for the tile's first token.
__device__ __forceinline__ float* part_of(const Params& params, const Tile& tile) {
  const int column = params.gemm.epilogue.gated() ? 2 * tile.n_tile + tile.half : tile.n_tile;
  return params.parts + tile.part * params.part_stride + tile.flat_row(params) * params.part_row_stride +
         column * kTileN + own_n();
}

template <int kTileM>
__device__ __forceinline__ void store_part(const Params& params, const Tile& tile,
                                           const Accumulators<kTileM>& accum) {
  float* part = part_of(params, tile);
  accum.for_each_token([&](int index, int token) {
    if (token < tile.rows)
      gpu::store_floats(part, token * params.part_row_stride, accum.values[index], NG_FLOAT32);
  });
}

template <int kTileM>
__device__ __forceinline__ void add_part(const Params& params, const Tile& tile,
                                         Accumulators<kTileM>& accum) {
  const float* part = part_of(params, tile);
  accum.for_each_token([&](int index, int token) {
    const float4 four =
        *reinterpret_cast<const float4*>(part + min(token, tile.rows - 1) * params.part_row_stride);
    const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) accum.values[index][i] += values[i];
  });
}

template <int kTileM>
__device__ __forceinline__ void store_output(const Params& params, const Tile& tile,
                                             const Accumulators<kTileM>& accum) {
  const View& out = params.out;
  const int column = tile.n_tile * kTileN + own_n();
  const int columns = params.gemm.n - column;
  if (columns <= 0) return;
  float bias[4] = {};
  if (params.gemm.epilogue.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias[i] = gpu::load_bias(params.gemm.epilogue, tile.group, column + min(i, columns - 1));
  }
  const int64_t first = out.offset(tile.token_group(params), tile.first_row, column);
  const auto store_each = [&](auto store) {
    accum.for_each_token([&](int index, int token) {
      const float* own = accum.values[index];
      const float four[] = {own[0] + bias[0], own[1] + bias[1], own[2] + bias[2], own[3] + bias[3]};
      if (token < tile.rows) store(first + token * out.row_stride, four);
    });
  };
  if (params.out_is_aligned) {
    store_each(
        [&](int64_t offset, const float(&four)[4]) { gpu::store_floats(out.data, offset, four, out.dtype); });
    return;
  }
#pragma unroll 1
  for (int i = 0; i < min(columns, 4); ++i) {
    store_each([&](int64_t offset, const float(&four)[4]) {
      const float one[] = {i == 0 ? four[0] : i == 1 ? four[1] : i == 2 ? four[2] : four[3]};
      gpu::store_floats(out.data, offset + i, one, out.dtype);
    });
  }
}

// Leaves the two channels of this half of the tile in the last two of each token's accumulators.
template <int kTileM>
__device__ __forceinline__ void activate(const Params& params, const Tile& tile,
                                         Accumulators<kTileM>& accum) {
  const gpu::Epilogue& epilogue = params.gemm.epilogue;
  if (epilogue.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = gpu::load_bias(epilogue, tile.group, tile.weight_row(params, own_n() + i));
#pragma unroll
      for (float(&own)[4] : accum.values) own[i] += bias;
    }
  }
  const bool inside = tile.n_tile * kTileN + own_n() < epilogue.channels;
  gpu::with_formula(epilogue.gate, [&](auto formula) {
#pragma unroll
    for (float(&own)[4] : accum.values) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float value = gpu::gated_compactly<decltype(formula)::value>(own[i], own[2 + i], epilogue.gate);
        own[2 + i] = inside ? value : 0.0F;
      }
    }
  });
}

// All the consumers call this together.
template <int kTileM>
__device__ __forceinline__ void store_hidden(const Params& params, const Tile& tile,
                                             const Accumulators<kTileM>& channels) {
  const int channel = own_n();
  float4* warp_amax = control().warp_amax;
  channels.for_each_token([&](int index, int token) {
    float amax = 0.0F;
#pragma unroll
    for (const float value : channels.values[index]) amax = gpu::max_nan(amax, fabsf(value));
#pragma unroll
    for (int distance = 4; distance < gpu::kLanes; distance *= 2)
      amax = gpu::max_nan(amax, __shfl_xor_sync(gpu::kWholeWarp, amax, distance));
    if (channel % 32 == 0) (&warp_amax[token].x)[channel / 32] = amax;
  });
  ptx::bar_sync(kConsumerBarrier, kConsumerThreads);

  // One thread for each token does the divisions.
  const gpu::GroupRows& hidden = params.gemm.epilogue.hidden;
  const auto first_row = static_cast<int>(tile.flat_row(params));
  if (const auto token = static_cast<int>(gpu::thread_index()); token < tile.rows) {
    const float4 amax = warp_amax[token];
    const float scale =
        gpu::FixedScale(params.gemm.epilogue.hidden_scale.of(tile.group))
            .or_from(gpu::max_nan(gpu::max_nan(amax.x, amax.y), gpu::max_nan(amax.z, amax.w)));
    hidden.scale(first_row + token, tile.n_tile) = scale;
    control().inverse_scales[token] = gpu::inverse_of(scale);
  }
  ptx::bar_sync(kConsumerBarrier, kConsumerThreads);

  uint8_t* first = hidden.data + int64_t{first_row} * hidden.row_bytes + tile.n_tile * kTileN + channel;
  channels.for_each_token([&](int index, int token) {
    const uint32_t four = gpu::pack_e4m3(channels.values[index], control().inverse_scales[token]);
    if (token < tile.rows) *reinterpret_cast<uint32_t*>(first + token * hidden.row_bytes) = four;
  });
}

template <int kTileM>
__device__ __forceinline__ void store_bf16_hidden(const Params& params, const Tile& tile,
                                                  const Accumulators<kTileM>& channels) {
  const View& out = params.out;
  const int channel = tile.n_tile * kTileN + own_n();
  if (channel >= out.cols) return;
  const int64_t first = out.offset(tile.token_group(params), tile.first_row, channel);
  channels.for_each_token([&](int index, int token) {
    if (token < tile.rows)
      gpu::store_floats(out.data, first + token * out.row_stride, channels.values[index], NG_BFLOAT16);
  });
}

// sum(accum) adds up a tile, or a half of a gated one, and returns it. With `in_parts` that is only a part of
// K.
template <int kTileM, class Sum>
__device__ __forceinline__ void accumulate_and_store(const Params& params, bool in_parts, bool weight_only,
                                                     Sum sum) {
  float first_half[Accumulators<kTileM>::kTokens][2] = {};
#pragma unroll 1
  while (true) {
    Accumulators<kTileM> accum;
    const Tile tile = sum(accum);
    if (in_parts) return store_part(params, tile, accum);
    if (kTileM > kMaxGatedTileM || !params.gemm.epilogue.gated()) return store_output(params, tile, accum);
    activate(params, tile, accum);
#pragma unroll
    for (int i = 0; i < 2 * accum.kTokens; ++i) accum.values[i / 2][i % 2] = first_half[i / 2][i % 2];
    if (tile.half == 1)
      return weight_only ? store_bf16_hidden(params, tile, accum) : store_hidden(params, tile, accum);
#pragma unroll
    for (int i = 0; i < 2 * accum.kTokens; ++i) first_half[i / 2][i % 2] = accum.values[i / 2][2 + i % 2];
  }
}

}  // namespace ng::portable
