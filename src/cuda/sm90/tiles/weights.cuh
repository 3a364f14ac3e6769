// Which weights a tile loads, and how L2 is to treat them.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/copy.cuh"

namespace ng::sm90 {

// The weight rows of a tile: two runs, which are gate and up, or else follow each other.
struct WeightRows {
  int group;
  int first[2];
  int run;   // rows in each
  int last;  // of the group

  __device__ __forceinline__ int at(int row) const {
    return min(row < run ? first[0] + row : first[1] + (row - run), last);
  }
};

// L2 fetches 256 bytes of a row at once, for two or four stages. Amid other traffic an evict-first line is
// gone within a microsecond, and the later stages would fetch it again.
template <class Tiles>
__device__ __forceinline__ ptx::L2Policy weight_policy(bool must_last) {
  return must_last || Tiles::kRowBytes < kScaleBlock ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
}

}  // namespace ng::sm90
