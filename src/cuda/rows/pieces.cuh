// How scatter and gather share out their work: a warp takes one piece of one token's row.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.hpp"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

inline constexpr int kPieceWarps = 4;
inline constexpr int kVectorBytes = sizeof(uint4);

// Whether each row is a whole number of aligned 16-byte vectors.
inline bool has_vector_rows(const View& view) {
  const int64_t lengths = (view.cols | view.row_stride | view.group_stride) * element_bytes(view.format);
  return view.col_stride == 1 && (lengths | reinterpret_cast<intptr_t>(view.data)) % kVectorBytes == 0;
}

// Only past the limit on a grid does a warp take more than one piece.
inline Grid grid_for_pieces(int64_t tokens, int64_t pieces) {
  constexpr int64_t kMaxBlocks = INT32_MAX;
  const int64_t blocks = std::min(ceil_div(tokens * pieces, kPieceWarps), kMaxBlocks);
  return {dim3(static_cast<unsigned>(blocks)), dim3(kPieceWarps * kLanes)};
}

// Waits for the stream's previous kernel, and then calls work(token, piece) for the warp's share.
template <class Work>
__device__ __forceinline__ void for_own_pieces(int64_t tokens, int64_t pieces, const Work& work) {
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const int64_t warps = int64_t{gridDim.x} * kPieceWarps;
  for (int64_t item = int64_t{blockIdx.x} * kPieceWarps + warp_index(); item < tokens * pieces;
       item += warps) {
    work(item / pieces, item % pieces);
  }
}

// Removes the lowest lane from a set, and returns it.
__device__ __forceinline__ int take_lane(unsigned& lanes) {
  const int lane = __ffs(lanes) - 1;
  lanes &= lanes - 1;
  return lane;
}

}  // namespace ng::gpu
