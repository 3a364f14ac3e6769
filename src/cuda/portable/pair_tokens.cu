// A warp writes one piece of one pair's row, and each of its lanes sixteen values.
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/portable/pair_tokens.hpp"
#include "cuda/rows/pieces.cuh"

namespace ng::portable {
namespace {

constexpr int kPieceCols = gpu::kLanes * gpu::kLaneValues;

__device__ __forceinline__ void unpack_eight(uint4 stored, ng_format dtype, float weight,
                                             float (&values)[8]) {
  const uint32_t pairs[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 two = gpu::unpack_pair(pairs[i], dtype);
    values[2 * i] = two.x * weight;
    values[2 * i + 1] = two.y * weight;
  }
}

__device__ __forceinline__ uint2 quantize_eight(uint4 stored, ng_format dtype, float weight, float inverse) {
  float values[8];
  unpack_eight(stored, dtype, weight, values);
  return {gpu::pack_e4m3(values, inverse), gpu::pack_e4m3(values + 4, inverse)};
}

__device__ __forceinline__ void write_piece(const PairTokens& pairs, int token, int slot, int col) {
  const View& x = pairs.x;
  const auto row = static_cast<int>(gpu::load_integer(pairs.rows, pairs.rows.offset(0, token, slot)));
  if (row < 0 || col >= x.cols) return;
  const float weight =
      pairs.weights.present() ? gpu::load_float(pairs.weights, pairs.weights.offset(0, token, slot)) : 1.0F;
  const int64_t offset = x.offset(0, pairs.first_token + token, col);

  if (pairs.weight_only) {
    const auto* stored = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + offset);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[8];
      unpack_eight(stored[half], x.dtype, weight, values);
      gpu::store_floats(pairs.out.data, row * x.cols + col + 8 * half, values, NG_BFLOAT16);
    }
    return;
  }
  gpu::QuantizedLane own;
  if (x.dtype == NG_E4M3) {
    own.bytes = *reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(x.data) + offset);
    own.scale = *pairs.x_scales.at(0, pairs.first_token + token, col / kScaleBlock) * weight;
  } else {
    // The pair has a row, so its id names an expert.
    int64_t expert = gpu::load_integer(pairs.ids, pairs.ids.offset(0, token, slot));
    if (pairs.expert_map.present())
      expert = gpu::load_integer(pairs.expert_map, pairs.expert_map.offset(0, 0, expert));
    own.scale = *pairs.static_scale.of(expert);
    const float inverse = gpu::inverse_of(own.scale);
    const auto* stored = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + offset);
    const uint2 low = quantize_eight(stored[0], x.dtype, weight, inverse);
    const uint2 high = quantize_eight(stored[1], x.dtype, weight, inverse);
    own.bytes = {low.x, low.y, high.x, high.y};
  }
  *reinterpret_cast<uint4*>(pairs.out.data + int64_t{row} * pairs.out.row_bytes + col) = own.bytes;
  if (col % kScaleBlock == 0) pairs.out.scale(row, col / kScaleBlock) = own.scale;
}

__global__ void __launch_bounds__(gpu::kPieceWarps* gpu::kLanes)
    pair_tokens_kernel(const __grid_constant__ PairTokens pairs) {
  const auto top_k = static_cast<int>(pairs.rows.cols);
  gpu::for_own_pieces(
      pairs.rows.rows * top_k, ceil_div(pairs.x.cols, kPieceCols), [&](int64_t pair, int64_t piece) {
        write_piece(pairs, static_cast<int>(pair) / top_k, static_cast<int>(pair) % top_k,
                    static_cast<int>(piece) * kPieceCols + gpu::lane_index() * gpu::kLaneValues);
      });
}

}  // namespace

void load_pair_tokens_kernel() { gpu::load_kernel(pair_tokens_kernel); }

void write_pair_tokens(const PairTokens& pairs, const gpu::Placement& placement) {
  const gpu::Grid grid = gpu::grid_for_pieces(pairs.rows.rows * pairs.rows.cols,
                                              ceil_div(pairs.x.cols, kPieceCols), placement.max_ctas());
  gpu::launch(pair_tokens_kernel, grid, placement.stream, pairs);
}

}  // namespace ng::portable
