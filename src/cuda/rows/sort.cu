// A counting sort without atomics, so that it is stable. Each warp owns a run of tokens and a tally of its
// own. It walks the run twice: to count, and, once the tally holds what all earlier warps counted, to place.
// With more than one block, a kernel before that leaves each block's counts in the workspace.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "core/backend.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/rows/rows.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kSteps = 8;       // whose ids are loaded together; in a step, a lane has one pair
constexpr int kMaxBlocks = 64;  // each block reads the counts of all
static_assert(kMaxTopK <= kLanes, "a step holds whole tokens");

struct SortParams {
  SortProblem problem;
  int* block_counts;  // [blocks, buckets]
  int64_t tokens_per_warp;
};

// The warps' tallies, then the buckets' rows in use, then their starts.
constexpr int shared_bytes(int buckets) {
  return ((kWarps + 2) * buckets + 1) * static_cast<int>(sizeof(int));
}

// Skips a column that the view does not have, and so all of an absent one.
__device__ __forceinline__ void store_index(const View& view, int64_t row, int64_t col, int64_t value) {
  if (col >= view.cols) return;
  if (view.format == NG_INT32) {
    static_cast<int32_t*>(view.data)[view.offset(0, row, col)] = static_cast<int32_t>(value);
  } else {
    static_cast<int64_t*>(view.data)[view.offset(0, row, col)] = value;
  }
}

// Replaces each key in [0, length) with the view's element at start + key * stride, and others with -1.
// The format is tested once, so that the loads are in flight together.
__device__ __forceinline__ void look_up(const View& view, int64_t start, int64_t stride, int64_t length,
                                        int64_t (&keys)[kSteps]) {
  const auto read = [&](const auto* table) {
#pragma unroll
    for (int64_t& key : keys) key = key >= 0 && key < length ? table[start + key * stride] : -1;
  };
  if (view.format == NG_INT32) {
    read(static_cast<const int32_t*>(view.data));
  } else {
    read(static_cast<const int64_t*>(view.data));
  }
}

// Calls visit(token, slot, bucket, place) for each of the warp's pairs; the bucket is -1 for one that gets
// no row. A bucket's places go on from its entry in `tally`, which is kept up to date.
template <class Visit>
__device__ __forceinline__ void rank_pairs(const SortParams& params, int* tally, const Visit& visit) {
  const SortProblem& problem = params.problem;
  const int lane = lane_index();
  const int slots = static_cast<int>(problem.ids.cols);
  const int step_tokens = kLanes / slots;
  const int slot = lane % slots;
  const bool has_pairs = lane / slots < step_tokens;
  const unsigned same_token = kWholeWarp >> (kLanes - slots) << (lane - slot);
  const int64_t begin = (int64_t{blockIdx.x} * kWarps + warp_index()) * params.tokens_per_warp;
  const int64_t end = min(begin + params.tokens_per_warp, problem.ids.rows);

  for (int64_t first = begin; first < end; first += kSteps * step_tokens) {
    const auto token_at = [&](int step) {
      return has_pairs ? first + step * step_tokens + lane / slots : end;
    };
    int64_t ids[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ids[step] = token_at(step);
    look_up(problem.ids, slot * problem.ids.col_stride, problem.ids.row_stride, end, ids);
    if (const View& map = problem.bucket_map; map.present()) look_up(map, 0, map.col_stride, map.cols, ids);

#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (first + step * step_tokens >= end) break;
      const int bucket = ids[step] >= 0 && ids[step] < problem.buckets ? static_cast<int>(ids[step]) : -1;
      const unsigned same_bucket = __match_any_sync(kWholeWarp, bucket);
      // The lane that takes the row which this pair would use.
      const int owner = problem.repeats == NG_SEPARATE_ROW ? lane : __ffs(same_bucket & same_token) - 1;
      const unsigned owners = __ballot_sync(kWholeWarp, owner == lane) & same_bucket;
      const int leader = __ffs(owners) - 1;
      int earlier = 0;
      if (bucket >= 0 && lane == leader) {
        earlier = tally[bucket];
        tally[bucket] = earlier + __popc(owners);
      }
      __syncwarp();
      const int place = __shfl_sync(kWholeWarp, earlier, leader) + __popc(owners & ((1U << owner) - 1));
      const bool dropped = problem.repeats == NG_NO_ROW && owner != lane;
      if (token_at(step) < end) visit(token_at(step), slot, dropped ? -1 : bucket, place);
    }
  }
}

// Leaves each warp's counts in its tally, and the block in step.
__device__ __forceinline__ void count_pairs(const SortParams& params, int* tallies) {
  int* tally = tallies + warp_index() * params.problem.buckets;
  for (int bucket = lane_index(); bucket < params.problem.buckets; bucket += kLanes) tally[bucket] = 0;
  __syncwarp();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  rank_pairs(params, tally, [](int64_t, int, int, int) {});
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ int tallies[];
  const int buckets = params.problem.buckets;
  count_pairs(params, tallies);
  for (int bucket = static_cast<int>(threadIdx.x); bucket < buckets; bucket += kThreads) {
    int count = 0;
    for (int warp = 0; warp < kWarps; ++warp) count += tallies[warp * buckets + bucket];
    params.block_counts[blockIdx.x * buckets + bucket] = count;
  }
}

// Turns the warps' counts of a bucket into their first places in it. Returns the whole grid's count.
__device__ __forceinline__ int share_bucket(const SortParams& params, int* tallies, int bucket) {
  const int buckets = params.problem.buckets;
  int place = 0;
  int later = 0;
  if (gridDim.x > 1) {
#pragma unroll 16
    for (unsigned block = 0; block < gridDim.x; ++block) {
      const int count = params.block_counts[block * buckets + bucket];
      place += block < blockIdx.x ? count : 0;
      later += block > blockIdx.x ? count : 0;
    }
  }
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const int count = tallies[warp * buckets + bucket];
    tallies[warp * buckets + bucket] = place;
    place += count;
  }
  return place + later;
}

__device__ __forceinline__ void lay_out_buckets(const SortParams& params, int* tallies, int* used,
                                                int* starts) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  const SortProblem& problem = params.problem;
  const View& capacities = problem.capacities;
  if (threadIdx.x == 0) starts[0] = 0;
  int64_t earlier_rows = 0;
  for (int first = 0; first < problem.buckets; first += kThreads) {
    const int bucket = first + static_cast<int>(threadIdx.x);
    const bool exists = bucket < problem.buckets;
    int64_t size = 0;
    if (exists && capacities.present())
      size = clamp_rows(load_integer(capacities, capacities.offset(0, 0, bucket)));
    const int wanted = exists ? share_bucket(params, tallies, bucket) : 0;
    if (!capacities.present()) size = wanted;
    int64_t start = 0;
    int64_t total = 0;
    Scan(scan_storage).ExclusiveSum(size, start, total);
    if (exists) {
      const auto end = static_cast<int>(clamp_rows(earlier_rows + start + size));
      starts[bucket + 1] = end;
      used[bucket] = min(wanted, end - static_cast<int>(clamp_rows(earlier_rows + start)));
    }
    earlier_rows += total;
    __syncthreads();
  }
}

__device__ __forceinline__ void label_row(const SortProblem& problem, int64_t row, int64_t token,
                                          int bucket) {
  store_index(problem.row_tokens, 0, row, token);
  store_index(problem.row_buckets, 0, row, bucket);
}

// A warp takes the padding of a bucket, and the whole grid the rows after the last one.
__device__ __forceinline__ void label_unused_rows(const SortProblem& problem, const int* used,
                                                  const int* starts) {
  const int64_t rows = max(problem.row_tokens.cols, problem.row_buckets.cols);
  if (rows == 0) return;
  const int thread = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const int threads = static_cast<int>(gridDim.x) * kThreads;
  if (problem.capacities.present()) {
    for (int bucket = thread / kLanes; bucket < problem.buckets; bucket += threads / kLanes) {
      const int64_t end = min(int64_t{starts[bucket + 1]}, rows);
      for (int64_t row = int64_t{starts[bucket]} + used[bucket] + lane_index(); row < end; row += kLanes) {
        label_row(problem, row, -1, -1);
      }
    }
  }
  for (int64_t row = int64_t{starts[problem.buckets]} + thread; row < rows; row += threads) {
    label_row(problem, row, -1, -1);
  }
}

__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ int tallies[];
  const SortProblem& problem = params.problem;
  int* used = tallies + kWarps * problem.buckets;
  int* starts = used + problem.buckets;
  count_pairs(params, tallies);
  lay_out_buckets(params, tallies, used, starts);

  rank_pairs(params, tallies + warp_index() * problem.buckets,
             [&](int64_t token, int slot, int bucket, int place) {
               const int row = bucket >= 0 && place < used[bucket] ? starts[bucket] + place : -1;
               store_index(problem.rows, token, slot, row);
               if (row >= 0) label_row(problem, row, token, bucket);
             });
  label_unused_rows(problem, used, starts);
  if (blockIdx.x != 0) return;
  for (int bucket = static_cast<int>(threadIdx.x); bucket <= problem.buckets; bucket += kThreads) {
    store_index(problem.offsets, 0, bucket, starts[bucket]);
    if (bucket < problem.buckets) store_index(problem.counts, 0, bucket, used[bucket]);
  }
}

int64_t tokens_per_step(const SortProblem& problem) { return kLanes / problem.ids.cols; }
int64_t steps_of(const SortProblem& problem) { return ceil_div(problem.ids.rows, tokens_per_step(problem)); }

// A second kernel pays once a warp would have to load twice. From there on, shorter runs are faster.
int blocks_for(const SortProblem& problem) {
  const int64_t steps = steps_of(problem);
  if (steps <= kWarps * kSteps) return 1;
  return static_cast<int>(std::min<int64_t>(ceil_div(steps, kWarps * kSteps / 2), kMaxBlocks));
}

}  // namespace

void load_sort_kernels() {
  load_kernel(count_kernel, shared_bytes(kMaxExperts));
  load_kernel(place_kernel, shared_bytes(kMaxExperts));
}

size_t sort_pairs_workspace(const SortProblem& problem) {
  const int blocks = blocks_for(problem);
  return blocks == 1 ? 0 : sizeof(int) * blocks * problem.buckets;
}

void sort_pairs(const SortProblem& problem, const Context& context) {
  require_workspace(context, sort_pairs_workspace(problem));
  const int blocks = blocks_for(problem);
  const SortParams params{problem, static_cast<int*>(context.workspace),
                          ceil_div(steps_of(problem), blocks * kWarps) * tokens_per_step(problem)};
  const Grid grid{dim3(blocks), dim3(kThreads), shared_bytes(problem.buckets)};
  if (blocks > 1) launch(count_kernel, grid, context.stream, params);
  launch(place_kernel, grid, context.stream, params);
}

}  // namespace ng::gpu
