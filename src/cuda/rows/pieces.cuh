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

// Only past the limit on a grid does a warp take more than one piece.
inline Grid grid_for_pieces(int64_t tokens, int64_t pieces, int max_ctas = 0) {
  return limited_grid(ceil_div(tokens * pieces, kPieceWarps), kPieceWarps * kLanes, max_ctas);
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
