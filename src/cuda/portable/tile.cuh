// A tile of 128 weight rows by up to 128 tokens: where it lies, and which of its accumulators a thread holds.
#pragma once

#include "cuda/parts/gemm_tiles.cuh"
#include "cuda/portable/kernels.hpp"

namespace ng::portable {

extern __shared__ __align__(128) uint8_t shared_memory[];

inline constexpr int kConsumerBarrier = 1, kProducerBarrier = 2;

struct alignas(16) Tile {
  int group;
  int first_row, rows;  // no rows: the CTA's work has ended
  int n_tile;
  int half;  // of a gated tile
  int part;  // of K
  int ends;  // in a stage's header: whether it is the last of this half and part

  __device__ __forceinline__ int token_group(const Params& params) const {
    return params.grouping == Grouping::kCounts ? group : 0;
  }

  // Among the rows of all groups.
  __device__ __forceinline__ int64_t flat_row(const Params& params) const {
    return int64_t{token_group(params)} * params.schedule.rows + first_row;
  }

  // Half h of a gated tile holds, in each four rows, the gate and then the up of channels 2h and 2h + 1 of a
  // four. Ungated experts have the gate's row in both places. Rows past the edge repeat the last one, and are
  // never stored.
  __device__ __forceinline__ int weight_row(const Params& params, int row) const {
    const gpu::Epilogue& epilogue = params.gemm.epilogue;
    if (!epilogue.gated()) return min(n_tile * kTileN + row, params.gemm.n - 1);
    const int channel = n_tile * kTileN + (row & ~3) + 2 * half + (row & 1);
    return min(channel, epilogue.channels - 1) * epilogue.channel_step +
           ((row & 2) != 0 ? epilogue.up_offset : 0);
  }
};

struct Control {
  uint64_t full[kMaxStages], empty[kMaxStages];
  Tile headers[kMaxStages];
  float4 warp_amax[kMaxGatedTileM];  // of each token's activations, in the four warps that have them
  float inverse_scales[kMaxGatedTileM];
};
static_assert(sizeof(Control) == kControlBytes);

__device__ __forceinline__ Control& control() { return *reinterpret_cast<Control*>(shared_memory); }

// A CTA's view of all the GEMM's tiles. The whole CTA makes it, which synchronises it, and whole warps
// use it.
class Tiles {
 public:
  __device__ __forceinline__ explicit Tiles(const Params& params) : params_(params) {
    count_ = params.schedule.dense_tiles();
    const bool counted = is_counted(params.grouping);
    if (counted && gpu::warp_index() == 0)
      gpu::build_group_table(params.schedule, params.grouping, params.groups, memory());
    __syncthreads();
    if (counted) count_ = table().tile_begin[params.schedule.groups] * params.schedule.n_tiles.value;
  }

  __device__ __forceinline__ int count() const { return count_; }

  // The group is -1 for a band that has none.
  __device__ __forceinline__ Tile operator[](int index) const {
    const TilePlace tile = gpu::gemm_tile(params_.schedule, params_.grouping, params_.groups, table(), index);
    return {tile.group, tile.first_row, tile.rows, tile.n_tile};
  }

 private:
  __device__ __forceinline__ int* memory() const {
    return reinterpret_cast<int*>(shared_memory + params_.layout.group_table);
  }
  __device__ __forceinline__ GroupTable table() const {
    return gpu::group_table_at(memory(), params_.schedule.groups);
  }

  const Params& params_;
  int count_;
};

// Weights are the instruction's A operand, so that the work can follow the row count. Four warps share the
// weight rows, and two such sets take the eights of tokens in turn.
__device__ __forceinline__ int own_n() { return static_cast<int>(gpu::thread_index() % 128 / 4 * 4); }
__device__ __forceinline__ int warp_token() { return static_cast<int>(gpu::thread_index() / 128 * 8); }
__device__ __forceinline__ int own_m() {
  return warp_token() + 2 * (static_cast<int>(gpu::thread_index() % 4));
}

// values[2j + e][i] is token own_m() + 16j + e and weight row own_n() + i.
template <int kTileM>
struct Accumulators {
  static constexpr int kTokens = kTileM / 8;
  float values[kTokens][4] = {};

  // Calls visit(index into values, token).
  template <class Visit>
  __device__ __forceinline__ static void for_each_token(Visit visit) {
    const int first = own_m();
#pragma unroll
    for (int index = 0; index < kTokens; ++index) visit(index, first + index / 2 * kStepM + index % 2);
  }
};

template <int kTileM>
struct TileM {};

// Calls body(tile_m) with the smallest tile_m that holds `rows`, as a compile-time constant.
template <int kTileM = kStepM, class Body>
__device__ __forceinline__ void with_tile_m(int rows, Body body) {
  if constexpr (kTileM < kMaxTileM) {
    if (rows > kTileM) return with_tile_m<2 * kTileM>(rows, body);
  }
  body(TileM<kTileM>{});
}

}  // namespace ng::portable
