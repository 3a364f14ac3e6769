// Which tiles of sm90-experts a CTA takes. Every CTA sorts the pairs by expert for itself, and cuts each
// expert's into M tiles. The tiles are then shared out in runs, so that a CTA seldom needs other tokens for
// its next one.
#pragma once

#include "cuda/moe/inputs.cuh"
#include "cuda/sm90/cta.cuh"
#include "cuda/sm90/decode/params.hpp"

namespace ng::sm90::by_expert {

struct alignas(4) SortedPair {
  int16_t expert;  // -1 after those that have one
  uint8_t pair;
  bool starts_tile;
};
static_assert(kMaxSortedPairs <= 256);

struct Sorted {
  alignas(16) int keys[kMaxSortedPairs];
  SortedPair pairs[kMaxSortedPairs + kExpertTileM];
};

// By the whole CTA. Returns the number of M tiles. wait() makes the ids safe to read.
template <class Wait>
__device__ __forceinline__ int sort_pairs(const DecodeParams& params, Sorted& sorted, Wait wait) {
  constexpr int kLast = kMaxExperts * kMaxSortedPairs;
  const int pair = static_cast<int>(threadIdx.x);
  const int64_t offset = gpu::pair_offset(params.top_k, params.inputs.ids, pair);
  if (pair < kMaxSortedPairs + kExpertTileM) sorted.pairs[pair] = {-1, 0, false};
  wait();
  const int expert =
      pair < params.pairs ? gpu::expert_of(params.inputs, gpu::load_integer(params.inputs.ids, offset)) : -1;
  const int least_key = expert * kMaxSortedPairs, key = least_key + pair;
  if (pair < kMaxSortedPairs) sorted.keys[pair] = expert < 0 ? kLast : key;
  __syncthreads();
  bool starts_tile = false;
  if (expert >= 0) {
    int rank = 0, first = 0;  // of the expert's pairs
#pragma unroll 2
    for (int i = 0; i < params.pairs; i += 4) {
      const int4 others = *reinterpret_cast<const int4*>(sorted.keys + i);
      const auto below = [&](int bar) {
        return (others.x < bar) + (others.y < bar) + (others.z < bar) + (others.w < bar);
      };
      rank += below(key);
      first += below(least_key);
    }
    starts_tile = (rank - first) % kExpertTileM == 0;
    sorted.pairs[rank] = {static_cast<int16_t>(expert), static_cast<uint8_t>(pair), starts_tile};
  }
  return __syncthreads_count(starts_tile);
}

// A warp's way through its CTA's tiles: `for (Tile tile(...); tile.left > 0; tile.advance())`.
class Tile {
 public:
  int left;  // counting this one
  int n_tile;
  int expert = 0, first_row = 0, rows = 0;  // among the sorted pairs
  bool has_new_rows = true;

  __device__ __forceinline__ Tile(const DecodeParams& params, const Sorted& sorted, int m_tiles)
      : params_(params), sorted_(sorted) {
    const int tiles = m_tiles * params.n_tiles.value, cta = static_cast<int>(blockIdx.x);
    const int first = params.ctas.quotient(tiles * cta);
    left = uniform(params.ctas.quotient(tiles * (cta + 1)) - first);
    int m_tile = params.n_tiles.quotient(first);
    n_tile = uniform(first - m_tile * params.n_tiles.value);
    if (left == 0) return;

    const int lane = lane_index();
#pragma unroll 1
    for (;; first_row += gpu::kLanes) {
      const bool starts = sorted.pairs[first_row + lane].starts_tile;
      const unsigned all = __ballot_sync(gpu::kWholeWarp, starts);
      const unsigned own =
          __ballot_sync(gpu::kWholeWarp, starts && __popc(all & ((1U << lane) - 1)) == m_tile);
      if (own != 0) {
        first_row += __ffs(own) - 1;
        break;
      }
      m_tile -= __popc(all);
    }
    find_rows();
  }

  __device__ __forceinline__ void advance() {
    --left;
    has_new_rows = ++n_tile == params_.n_tiles.value;
    if (!has_new_rows) return;
    n_tile = 0;
    first_row += rows;
    find_rows();
  }

  __device__ __forceinline__ int pair_of(int row) const { return sorted_.pairs[first_row + row].pair; }

  // Whether another M tile may read the same weights.
  __device__ __forceinline__ bool shares_weights() const {
    return rows == kExpertTileM || (first_row > 0 && sorted_.pairs[first_row - 1].expert == expert);
  }

 private:
  __device__ __forceinline__ void find_rows() {
    const int own = sorted_.pairs[first_row + lane_index() % kExpertTileM].expert;
    expert = uniform(own);
    rows = __popc(__ballot_sync(gpu::kWholeWarp, own == expert)) / (gpu::kLanes / kExpertTileM);
  }

  const DecodeParams& params_;
  const Sorted& sorted_;
};

}  // namespace ng::sm90::by_expert
