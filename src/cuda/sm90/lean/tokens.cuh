// How a CTA of the lean kernel gets all the tokens into shared memory, and quantises them there.
#pragma once

#include "cuda/parts/group_quantizer.cuh"
#include "cuda/sm90/lean/params.cuh"

namespace ng::sm90::lean {

using gpu::kGroupLanes;

// One lane's sixteen values of one token's K tile. Lanes past the last group repeat that one.
struct Piece {
  int group, row, k_tile, first;

  [[nodiscard]] __device__ __forceinline__ int col() const { return k_tile * kTileK + first; }
  [[nodiscard]] __device__ __forceinline__ int row_place(const LeanLayout& layout) const {
    return layout.tokens + row * layout.token_pitch;
  }
  [[nodiscard]] __device__ __forceinline__ int scale_place(const LeanLayout& layout) const {
    return layout.token_scales + (k_tile * kMaxLeanRows + row) * 4;
  }
};

template <class Visit>
__device__ __forceinline__ void for_own_pieces(const Params& params, int warp, Visit visit) {
  const int groups = params.m * params.k_tiles.value;
#pragma unroll 1
  for (int first = warp * (kLanes / kGroupLanes); first < groups;
       first += static_cast<int>(blockDim.x) / kGroupLanes) {
    const int group = min(first + own_lane() / kGroupLanes, groups - 1), row = params.k_tiles.quotient(group);
    visit(Piece{group, row, group - row * params.k_tiles.value, own_lane() % kGroupLanes * 16});
  }
}

// Zeros stand in for what lies past K.
template <MmaType kTokens>
__device__ __forceinline__ void copy_tokens(const Params& params, int warp) {
  const LeanLayout& layout = params.layout;
  for_own_pieces(params, warp, [&](const Piece& piece) {
    const uint8_t* row = params.tokens + piece.row * params.token_pitch;
    if (kTokens == MmaType::kE4m3 && params.token_dtype == NG_E4M3) {
      ptx::cp_async_16_alone(address_of(piece.row_place(layout) + piece.col()), row + piece.col(),
                             piece.col() < params.k ? 16 : 0);
      if (piece.first == 0)
        ptx::cp_async_4(address_of(piece.scale_place(layout)),
                        params.token_scales.at(0, piece.row, piece.k_tile), piece.col() < params.k ? 4 : 0);
      return;
    }
    const int start = piece.k_tile * 2 * kTileK;
    const int to = kTokens == MmaType::kE4m3 ? layout.stored + piece.group * 2 * kTileK
                                             : piece.row_place(layout) + start;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = half * kTileK + piece.first;
      ptx::cp_async_16_alone(address_of(to + byte), row + start + byte, start + byte < 2 * params.k ? 16 : 0);
    }
  });
}

__device__ __forceinline__ void read_stored(const Params& params, const Piece& piece,
                                            float (&values)[gpu::kLaneValues]) {
  const auto* stored = &shared_at<uint4>(params.layout.stored + 2 * (piece.group * kTileK + piece.first));
  const uint4 low = stored[0], high = stored[1];
  const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < gpu::kLaneValues / 2; ++i) {
    const float2 two = gpu::unpack_pair(pairs[i], params.token_dtype);
    values[2 * i] = two.x;
    values[2 * i + 1] = two.y;
  }
}

// By the whole CTA. A warp reads only the values that it copied itself.
__device__ __forceinline__ void quantize_tokens(const Params& params, int warp, gpu::FixedScale fixed) {
  const LeanLayout& layout = params.layout;
  float* amaxes = &shared_at<float>(layout.amaxes);
  float values[gpu::kLaneValues];
  if (params.per_row) {
    for_own_pieces(params, warp, [&](const Piece& piece) {
      read_stored(params, piece, values);
      amaxes[piece.group] = gpu::group_amax(values);
    });
    __syncthreads();
  }
  for_own_pieces(params, warp, [&](const Piece& piece) {
    if (params.per_row) {
      float amax = 0.0F;
#pragma unroll 1
      for (int k_tile = own_lane() % kGroupLanes; k_tile < params.k_tiles.value; k_tile += kGroupLanes)
        amax = gpu::max_nan(amax, amaxes[piece.row * params.k_tiles.value + k_tile]);
      fixed.exists = true;
      fixed.value = gpu::scale_for(gpu::max_over_lanes(amax, kGroupLanes));
    }
    read_stored(params, piece, values);
    const gpu::QuantizedLane own = gpu::quantize_group(values, fixed);
    shared_at<uint4>(piece.row_place(layout) + piece.col()) = own.bytes;
    shared_at<float>(piece.scale_place(layout)) = own.scale;
  });
}

}  // namespace ng::sm90::lean
