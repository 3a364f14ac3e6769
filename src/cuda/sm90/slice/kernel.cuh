// A small FP8 GEMM of up to 64 rows. A CTA owns up to 64 weight rows and all or half of K, and that slice
// fits its shared memory with the tokens. So every load is asked for within a microsecond of the start, and
// no stage is reused. The weights are wgmma's A operand, or beside more than 32 tokens its B. The steps, in
// order:
//
//   1. two producer warps   each ask for all of an operand
//   2. the consumers        copy the scales
//   3. four warpgroups      multiply every fourth K tile each
//   4. the consumers        add up the warpgroups' sums in order, and store
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/mainloop/mma.cuh"
#include "plan/sm90_slice_plan.hpp"

namespace ng::sm90::slice {

using gpu::kLanes;
using gpu::own_lane;

inline constexpr int kGroupWarps = kSliceRowsA / kStripRows;
inline constexpr int kMmaWarps = kSliceWarpgroups * kGroupWarps, kMmaThreads = kMmaWarps * kLanes;
inline constexpr int kThreads = kMmaThreads + 2 * kLanes;

enum NamedBarrier { kProducers = 1, kSetUp, kConsumers };

// FP32 scales, by row and K tile.
struct Scales {
  const float* data;
  int64_t row_stride, k_stride;
  int row_shift;

  __device__ __forceinline__ const float* at(int row, int k_tile) const {
    return data + (row >> row_shift) * row_stride + k_tile * k_stride;
  }
};

// Each line is a cache miss, so they come in order of use.
struct Params {
  CUtensorMap weight_map, token_map;
  int m, n, k_tiles;
  int tile_n;
  int split_shift;  // 1 where two CTAs share K, or 0
  SliceLayout layout;
  const uint8_t* weights;
  int64_t weight_pitch;
  Scales weight_scales, token_scales;
  bool stores_pairs;  // out has aligned rows of 16-bit values, and nothing is added
  View out, bias, add;
};

// At the start of shared memory. Setting up a barrier delays the first load, so each serves a round: one K
// tile for each warpgroup.
struct Control {
  uint64_t round_arrived[kMaxSliceKTiles / kSliceWarpgroups];
  uint64_t sums_arrived;  // from both CTAs, where K is split
  float bias[kSliceRowsA];
};
static_assert(sizeof(Control) <= kSliceControlBytes);

__device__ __forceinline__ Control& control() { return shared_at<Control>(0); }

// A CTA's share of the GEMM.
struct Slice {
  int first_row, rows, part, first_k_tile, k_tiles;

  __device__ __forceinline__ explicit Slice(const Params& params) {
    first_row = (blockIdx.x >> params.split_shift) * params.tile_n;
    rows = min(params.tile_n, params.n - first_row);
    part = params.split_shift != 0 ? blockIdx.x % 2 : 0;
    first_k_tile = part * params.layout.k_tiles;
    k_tiles = min(params.layout.k_tiles, params.k_tiles - first_k_tile);
  }
};

// ---- 1. The producers

__device__ __forceinline__ void produce(const Params& params, const Slice& slice, bool of_tokens) {
  constexpr int kOwnBarriers = kMaxSliceKTiles / kSliceWarpgroups / 2;
  const CUtensorMap* map = of_tokens ? &params.token_map : &params.weight_map;
  uint64_t* arrived = control().round_arrived;
  if (ptx::elect_sync()) {
    ptx::prefetch_tensormap(map);
#pragma unroll
    for (int i = 0; i < kOwnBarriers; ++i)
      ptx::mbarrier_init(arrived + (of_tokens ? kOwnBarriers : 0) + i, 2);
    if (of_tokens) ptx::mbarrier_init(&control().sums_arrived, 1);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
  ptx::bar_sync(kProducers, 2 * kLanes);
  ptx::barrier_arrive(kSetUp, kThreads);
  if (!ptx::elect_sync()) return;

  const int bytes = (of_tokens ? params.m : params.tile_n) * kTileK;
  const auto policy = of_tokens ? ptx::L2Policy::kNormal : ptx::L2Policy::kEvictFirst;
  uint32_t to = address_of(params.layout.weights + (of_tokens ? params.tile_n * kTileK : 0));
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int k_tile = 0; k_tile < slice.k_tiles; ++arrived) {
    const int end = min(k_tile + kSliceWarpgroups, slice.k_tiles);
    ptx::mbarrier_arrive_expect_tx(arrived, (end - k_tile) * bytes);
#pragma unroll 1
    for (; k_tile < end; ++k_tile, to += params.layout.k_tile_bytes)
      ptx::cp_async_bulk_tensor(to, map, (slice.first_k_tile + k_tile) * kTileK,
                                of_tokens ? 0 : slice.first_row, 0, arrived, policy);
  }
}

// ---- 2. The scales

// The first round's. More would hold up the scales.
__device__ __forceinline__ void prefetch_weights(const Params& params, const Slice& slice) {
  const int row = threadIdx.x / kSliceWarpgroups, k_tile = threadIdx.x % kSliceWarpgroups;
  if (row < slice.rows && k_tile < slice.k_tiles)
    ptx::prefetch_l2(params.weights + (slice.first_row + row) * params.weight_pitch +
                     (slice.first_k_tile + k_tile) * kTileK);
}

// A K tile has a scale for each row of A and then of B, so all layouts take one path.
template <int kRowsB>
__device__ __forceinline__ int scales_at(int k_tile, int row) {
  return kSliceControlBytes + (k_tile * (kSliceRowsA + kRowsB) + row) * 4;
}

template <int kRowsB, bool kSwapAb>
__device__ __forceinline__ void copy_scales_and_bias(const Params& params, const Slice& slice, int warp) {
#pragma unroll 1
  for (int k_tile = warp; k_tile < slice.k_tiles; k_tile += kMmaWarps) {
    const auto copy = [&](const Scales& scales, int first_row, int rows, bool is_a) {
#pragma unroll
      for (int first = 0; first < (is_a ? kSliceRowsA : kRowsB); first += kLanes) {
        if (const int row = first + own_lane(); row < rows)
          ptx::cp_async_4(address_of(scales_at<kRowsB>(k_tile, (is_a ? 0 : kSliceRowsA) + row)),
                          scales.at(first_row + row, slice.first_k_tile + k_tile));
      }
    };
    copy(params.weight_scales, slice.first_row, slice.rows, kSwapAb);
    copy(params.token_scales, 0, params.m, !kSwapAb);
  }
  if (const int row = threadIdx.x; row < slice.rows) {
    const View& bias = params.bias;
    control().bias[row] =
        bias.present() ? gpu::load_float(bias, (slice.first_row + row) * bias.col_stride) : -0.0F;
  }
  ptx::cp_async_wait_all();
}

// ---- 3. The MMAs. A warp has a strip of sixteen rows of A. With g = lane / 4 and t = lane % 4, accum[4j +
// 2r + e] is its row g + 8r, and row 8j + 2t + e of B. Rows past an operand's last hold anything, and are
// never stored.

template <int kRowsB, bool kSwapAb>
__device__ __forceinline__ void multiply(float (&accum)[kRowsB / 2], const Params& params, const Slice& slice,
                                         int warp) {
  const int a_row = warp % kGroupWarps * kStripRows + own_lane() / 4, b_row = own_lane() % 4 * 2;
  uint64_t* arrived = control().round_arrived;
#pragma unroll 1
  for (int k_tile = warp / kGroupWarps; k_tile < slice.k_tiles; k_tile += kSliceWarpgroups, ++arrived) {
    const float* scales = &shared_at<float>(scales_at<kRowsB>(k_tile, 0));
    float factors[kRowsB / 2], products[kRowsB / 2];
#pragma unroll
    for (int i = 0; i < kRowsB / 2; ++i)
      factors[i] = scales[a_row + i / 2 % 2 * 8] * scales[kSliceRowsA + b_row + i / 4 * 8 + i % 2];
    const uint32_t weights = address_of(params.layout.weights + k_tile * params.layout.k_tile_bytes) / 16;
    const uint32_t tokens = weights + params.tile_n * kTileK / 16;
    ptx::mbarrier_wait(arrived, 0);
    start_mma(products, kSwapAb ? weights : tokens, kSwapAb ? tokens : weights);
    ptx::wgmma_wait_group<0>(products);
#pragma unroll
    for (int i = 0; i < kRowsB / 2; ++i) accum[i] = fmaf(products[i], factors[i], accum[i]);
  }
}

// ---- 4. The output. One warp adds up a strip's sums for eight rows of B. Where K is split, the two CTAs
// take turns at those.

// The lane's place among the sums that a CTA receives for its `turn`th eight rows.
__device__ __forceinline__ int inbox_at(const Params& params, int turn, int sender, int strip) {
  const int first_sender = (turn * params.layout.strips + strip) * (kSliceWarpgroups << params.split_shift);
  return params.layout.weights + ((first_sender + sender) * kLanes + own_lane()) * 16;
}

// The inboxes take the operands' place, once every warp has finished with them.
template <int kRowsB>
__device__ __forceinline__ void exchange_sums(const float (&accum)[kRowsB / 2], const Params& params,
                                              const Slice& slice, int warp) {
  const int strip = warp % kGroupWarps, sender = slice.part * kSliceWarpgroups + warp / kGroupWarps;
  const int first = inbox_at(params, 0, sender, strip), step = inbox_at(params, 1, sender, strip) - first;
  const bool sends = strip < params.layout.strips;
  const auto four_of = [&](int j) {
    return float4{accum[4 * j], accum[4 * j + 1], accum[4 * j + 2], accum[4 * j + 3]};
  };
  if (params.split_shift == 0) {
    ptx::bar_sync(kConsumers, kMmaThreads);
#pragma unroll
    for (int j = 0; j < kRowsB / 8; ++j) {
      if (sends) shared_at<float4>(first + j * step) = four_of(j);
    }
    return ptx::bar_sync(kConsumers, kMmaThreads);
  }
  uint64_t* arrived = &control().sums_arrived;
  if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(arrived, (kRowsB / 8 + 1 - slice.part) / 2 * step);
  __syncwarp();
  ptx::cluster_sync();
#pragma unroll
  for (int j = 0; j < kRowsB / 8; ++j) {
    if (sends)
      ptx::st_async(ptx::mapa(address_of(first + j / 2 * step), j % 2), four_of(j),
                    ptx::mapa(ptx::shared_address(arrived), j % 2));
  }
  ptx::mbarrier_wait_cluster(arrived);
}

// The warp has eight tokens by eight of the slice's weight rows.
template <bool kSwapAb>
__device__ __forceinline__ void store_eight_by_eight(const Params& params, const Slice& slice,
                                                     int first_token, int first_row, float2 two) {
  const View& out = params.out;
  const int g = own_lane() / 4, t = own_lane() % 4;
  const auto row_of = [&](int e) { return first_row + (kSwapAb ? g : 2 * t + e); };
  two = {two.x + control().bias[row_of(0)], two.y + control().bias[row_of(1)]};
  if (params.stores_pairs) {
    uint32_t pair = gpu::pack_pair(two.x, two.y, out.dtype);
    if (kSwapAb) pair = ptx::movmatrix_trans(pair);
    auto* to =
        static_cast<uint16_t*>(out.data) + (first_token + g) * out.row_stride + slice.first_row + first_row;
    if (first_token + g < params.m) reinterpret_cast<uint32_t*>(to)[t] = pair;
    return;
  }
#pragma unroll 1
  for (int e = 0; e < 2; ++e, two.x = two.y) {
    const int token = first_token + (kSwapAb ? 2 * t + e : g), n = slice.first_row + row_of(e);
    if (token >= params.m || n >= params.n) continue;
    if (params.add.present()) two.x += gpu::load_float(params.add, params.add.offset(0, token, n));
    gpu::store_floats(out.data, token * out.row_stride + n, {two.x}, out.dtype);
  }
}

template <bool kSwapAb>
__device__ __forceinline__ void add_up_and_store(const Params& params, const Slice& slice, int warp) {
  const int strip = warp % kGroupWarps,
            a_end = min((strip + 1) * kStripRows, kSwapAb ? slice.rows : params.m);
  if (strip * kStripRows >= a_end) return;
#pragma unroll 1
  for (int turn = warp / kGroupWarps;; turn += kSliceWarpgroups) {
    const int b_row = 8 * ((turn << params.split_shift) + slice.part);
    if (b_row >= (kSwapAb ? params.m : slice.rows)) return;
    const float4* inbox = &shared_at<float4>(inbox_at(params, turn, 0, strip));
    float4 total{};
#pragma unroll
    for (int sender = 0; sender < 2 * kSliceWarpgroups; ++sender) {
      const float4 four = sender < kSliceWarpgroups << params.split_shift ? inbox[sender * kLanes] : float4{};
      total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
    }
#pragma unroll 1
    for (int a_row = strip * kStripRows; a_row < a_end; a_row += 8, total = {total.z, total.w})
      store_eight_by_eight<kSwapAb>(params, slice, kSwapAb ? b_row : a_row, kSwapAb ? a_row : b_row,
                                    {total.x, total.y});
  }
}

template <int kRowsB, bool kSwapAb>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Params params) {
  const int warp = gpu::warp_index();
  const Slice slice(params);
  if (warp >= kMmaWarps) return produce(params, slice, warp > kMmaWarps);

  prefetch_weights(params, slice);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  copy_scales_and_bias<kRowsB, kSwapAb>(params, slice, warp);
  __syncwarp();
  ptx::barrier_sync(kSetUp, kThreads);
  float accum[kRowsB / 2] = {};
  multiply<kRowsB, kSwapAb>(accum, params, slice, warp);
  exchange_sums<kRowsB>(accum, params, slice, warp);
  add_up_and_store<kSwapAb>(params, slice, warp);
}

}  // namespace ng::sm90::slice
