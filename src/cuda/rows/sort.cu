// A counting sort without atomics, so that it is stable. Each warp owns a run of tokens and a tally of its
// own. It walks the run twice: to count, and, once the tally holds what all earlier warps counted, to place.
// CTAs learn each other's counts from the workspace, where a kernel before that has left them.
//
// A warp's steps are serial and slow, so a small sort has a warp for each step or two, which keeps its pairs
// in registers. Its CTAs form a cluster and can wait for each other, so it is one kernel. Without
// clusters, only what fits one CTA is small.
#include <cooperative_groups.h>

#include <algorithm>
#include <type_traits>

#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/rows/rows.hpp"
#include "cuda/runtime/launch.hpp"
#include "plan/gpu_kind.hpp"

namespace ng::gpu {
namespace {

// In a step, a lane has one pair. The ids of kSteps steps are loaded together.
struct Large {
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kSteps = 8;
  static constexpr int kMaxCtas = kMaxSortCtas;  // each CTA reads the counts of all
};

struct Small {
  static constexpr int kWarps = 32, kThreads = kWarps * kLanes, kSteps = 2;
  static constexpr int kMaxCtas = 2;  // a larger cluster could wait for a rival, or not fit a green context
};

static_assert(kMaxTopK <= kLanes, "a step holds whole tokens");

struct SortParams {
  SortProblem problem;
  int* cta_counts;  // [CTAs, buckets]
  int64_t tokens_per_warp;
};

// The warps' tallies, then the buckets' rows in use, then their starts.
template <class Size>
constexpr int shared_bytes(int buckets) {
  return ((Size::kWarps + 2) * buckets + 1) * static_cast<int>(sizeof(int));
}

// Skips a column that the view does not have, and so all of an absent one.
__device__ __forceinline__ void store_index(const View& view, int64_t row, int64_t col, int64_t value) {
  if (col >= view.cols) return;
  if (view.dtype == NG_INT32) {
    static_cast<int32_t*>(view.data)[view.offset(0, row, col)] = static_cast<int32_t>(value);
  } else {
    static_cast<int64_t*>(view.data)[view.offset(0, row, col)] = value;
  }
}

// Replaces each key in [0, length) with the view's element at start + key * stride, and others with -1.
// The dtype is tested once, so that the loads are in flight together.
template <int kSteps>
__device__ __forceinline__ void look_up(const View& view, int64_t start, int64_t stride, int64_t length,
                                        int64_t (&keys)[kSteps]) {
  const auto read = [&](const auto* table) {
#pragma unroll
    for (int64_t& key : keys) key = key >= 0 && key < length ? table[start + key * stride] : -1;
  };
  if (view.dtype == NG_INT32) {
    read(static_cast<const int32_t*>(view.data));
  } else {
    read(static_cast<const int64_t*>(view.data));
  }
}

// Calls visit(step, token, slot, bucket, place) for each of the warp's pairs; the bucket is -1 for one that
// gets no row. A bucket's places go on from its entry in `tally`, which is kept up to date.
template <class Size, class Visit>
__device__ __forceinline__ void rank_pairs(const SortParams& params, int* tally, const Visit& visit) {
  constexpr int kSteps = Size::kSteps;
  const SortProblem& problem = params.problem;
  const int lane = lane_index();
  const int slots = static_cast<int>(problem.ids.cols);
  const int step_tokens = kLanes / slots;
  const int slot = lane % slots;
  const bool has_pairs = lane / slots < step_tokens;
  const unsigned same_token = kWholeWarp >> (kLanes - slots) << (lane - slot);
  const int64_t begin = (int64_t{blockIdx.x} * Size::kWarps + warp_index()) * params.tokens_per_warp;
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
      if (token_at(step) < end) visit(step, token_at(step), slot, dropped ? -1 : bucket, place);
    }
    if constexpr (std::is_same_v<Size, Small>) break;  // its warps have no further steps
  }
}

// Leaves each warp's counts in its tally, and the CTA in step. The places that it visits are the warp's.
template <class Size, class Visit>
__device__ __forceinline__ void count_pairs(const SortParams& params, int* tallies, const Visit& visit) {
  int* tally = tallies + warp_index() * params.problem.buckets;
  for (int bucket = lane_index(); bucket < params.problem.buckets; bucket += kLanes) tally[bucket] = 0;
  __syncwarp();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  rank_pairs<Size>(params, tally, visit);
  __syncthreads();
}

template <class Size>
__device__ __forceinline__ void publish_counts(const SortParams& params, const int* tallies) {
  const int buckets = params.problem.buckets;
#pragma unroll 1
  for (int bucket = static_cast<int>(threadIdx.x); bucket < buckets; bucket += Size::kThreads) {
    int count = 0;
#pragma unroll 8
    for (int warp = 0; warp < Size::kWarps; ++warp) count += tallies[warp * buckets + bucket];
    params.cta_counts[blockIdx.x * buckets + bucket] = count;
  }
}

// Turns the warps' counts of a bucket into their first places in it. Returns the whole grid's count.
template <class Size>
__device__ __forceinline__ int share_bucket(const SortParams& params, int* tallies, int bucket) {
  constexpr int kBatch = 8;  // loads that are in flight together
  constexpr unsigned kCtaBatch = std::min(16, int{Size::kMaxCtas});
  const int buckets = params.problem.buckets;
  int place = 0;
  int later = 0;
#pragma unroll 1
  for (unsigned first = 0; gridDim.x > 1 && first < gridDim.x; first += kCtaBatch) {
#pragma unroll
    for (unsigned step = 0; step < kCtaBatch; ++step) {
      const unsigned cta = first + step;
      const int count = cta < gridDim.x ? params.cta_counts[cta * buckets + bucket] : 0;
      place += cta < blockIdx.x ? count : 0;
      later += cta > blockIdx.x ? count : 0;
    }
  }
#pragma unroll 1
  for (int first = 0; first < Size::kWarps; first += kBatch) {
    int* column = tallies + first * buckets + bucket;
    int counts[kBatch];
#pragma unroll
    for (int warp = 0; warp < kBatch; ++warp) counts[warp] = column[warp * buckets];
#pragma unroll
    for (int warp = 0; warp < kBatch; ++warp) {
      column[warp * buckets] = place;
      place += counts[warp];
    }
  }
  return place + later;
}

// A thread takes a bucket. Unlike in a scan over the CTA, warps without one have nothing to do.
template <class Size>
__device__ __forceinline__ void lay_out_buckets(const SortParams& params, int* tallies, int* used,
                                                int* starts) {
  __shared__ int64_t run_rows[kMaxExperts / kLanes];  // of each warp's run of buckets
  const SortProblem& problem = params.problem;
  const View& capacities = problem.capacities;
  if (threadIdx.x == 0) starts[0] = 0;
  for (int first = 0; first < problem.buckets; first += Size::kThreads) {
    const int bucket = first + static_cast<int>(threadIdx.x);
    const int run = bucket / kLanes;
    const bool exists = bucket < problem.buckets;
    int64_t size = 0;
    if (exists && capacities.present())
      size = clamp_rows(load_integer(capacities, capacities.offset(0, 0, bucket)));
    const int wanted = exists ? share_bucket<Size>(params, tallies, bucket) : 0;
    if (!capacities.present()) size = wanted;
    int64_t end = 0;
    if (run * kLanes < problem.buckets) {
      end = sum_up_to_own_lane(size);
      if (lane_index() == kLanes - 1) run_rows[run] = end;
    }
    __syncthreads();
    if (exists) {
#pragma unroll 4
      for (int earlier = 0; earlier < run; ++earlier) end += run_rows[earlier];
      starts[bucket + 1] = static_cast<int>(clamp_rows(end));
      used[bucket] = min(wanted, static_cast<int>(clamp_rows(end) - clamp_rows(end - size)));
    }
    if constexpr (Size::kThreads >= kMaxExperts) break;
  }
  __syncthreads();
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
  const int thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const int threads = static_cast<int>(gridDim.x * blockDim.x);
  if (problem.capacities.present()) {
#pragma unroll 1
    for (int bucket = thread / kLanes; bucket < problem.buckets; bucket += threads / kLanes) {
      const int64_t end = min(int64_t{starts[bucket + 1]}, rows);
#pragma unroll 1
      for (int64_t row = int64_t{starts[bucket]} + used[bucket] + lane_index(); row < end; row += kLanes) {
        label_row(problem, row, -1, -1);
      }
    }
  }
#pragma unroll 1
  for (int64_t row = int64_t{starts[problem.buckets]} + thread; row < rows; row += threads) {
    label_row(problem, row, -1, -1);
  }
}

__device__ __forceinline__ void place_pair(const SortProblem& problem, const int* used, const int* starts,
                                           int64_t token, int slot, int bucket, int place) {
  const int row = bucket >= 0 && place < used[bucket] ? starts[bucket] + place : -1;
  store_index(problem.rows, token, slot, row);
  if (row >= 0) label_row(problem, row, token, bucket);
}

// Every CTA knows all of this. The first and the last share the work.
__device__ __forceinline__ void describe_buckets(const SortProblem& problem, const int* used,
                                                 const int* starts) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (int bucket = thread; bucket <= problem.buckets; bucket += threads) {
      store_index(problem.offsets, 0, bucket, starts[bucket]);
      if (bucket < problem.buckets) store_index(problem.counts, 0, bucket, used[bucket]);
    }
  }
  if (blockIdx.x != gridDim.x - 1 || !(problem.gate_up.table.present() || problem.down.table.present()))
    return;
#pragma unroll 1
  for (int entry = thread; entry < problem.buckets * GemmSizes::kAxes; entry += threads) {
    const int bucket = entry / GemmSizes::kAxes;
    const int axis = entry % GemmSizes::kAxes;
    store_index(problem.gate_up.table, bucket, axis, problem.gate_up.along(axis, used[bucket]));
    store_index(problem.down.table, bucket, axis, problem.down.along(axis, used[bucket]));
  }
}

__global__ void __launch_bounds__(Large::kThreads) count_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ int tallies[];
  count_pairs<Large>(params, tallies, [](int, int64_t, int, int, int) {});
  publish_counts<Large>(params, tallies);
}

__global__ void __launch_bounds__(Large::kThreads, 1)
    place_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ int tallies[];
  const SortProblem& problem = params.problem;
  int* used = tallies + Large::kWarps * problem.buckets;
  int* starts = used + problem.buckets;
  count_pairs<Large>(params, tallies, [](int, int64_t, int, int, int) {});
  lay_out_buckets<Large>(params, tallies, used, starts);
  rank_pairs<Large>(params, tallies + warp_index() * problem.buckets,
                    [&](int, int64_t token, int slot, int bucket, int place) {
                      place_pair(problem, used, starts, token, slot, bucket, place);
                    });
  label_unused_rows(problem, used, starts);
  describe_buckets(problem, used, starts);
}

__global__ void __launch_bounds__(Small::kThreads) small_kernel(const __grid_constant__ SortParams params) {
  extern __shared__ int tallies[];
  const SortProblem& problem = params.problem;
  const int* tally = tallies + warp_index() * problem.buckets;
  int* used = tallies + Small::kWarps * problem.buckets;
  int* starts = used + problem.buckets;
  struct {
    int token = -1, slot = 0, bucket = -1, place = 0;
  } own[Small::kSteps];
  count_pairs<Small>(params, tallies, [&](int step, int64_t token, int slot, int bucket, int place) {
    own[step] = {static_cast<int>(token), slot, bucket, place};
  });
#if __CUDA_ARCH__ == 900
  if (gridDim.x > 1) {
    publish_counts<Small>(params, tallies);
    cooperative_groups::this_cluster().sync();
  }
#endif
  lay_out_buckets<Small>(params, tallies, used, starts);
#pragma unroll
  for (auto& pair : own) {
    if (pair.bucket >= 0) pair.place += tally[pair.bucket];
    if (pair.token >= 0) place_pair(problem, used, starts, pair.token, pair.slot, pair.bucket, pair.place);
  }
  label_unused_rows(problem, used, starts);
  describe_buckets(problem, used, starts);
}

int64_t tokens_per_step(const SortProblem& problem) { return kLanes / problem.ids.cols; }
int64_t steps_of(const SortProblem& problem) { return ceil_div(problem.ids.rows, tokens_per_step(problem)); }

// Leaves room for the kernel's static shared memory.
constexpr int kPortableBuckets = 704;
static_assert(shared_bytes<Small>(kPortableBuckets) + 1024 <= plan::kAdaSharedBytes);

bool is_small(const SortProblem& problem, bool portable) {
  if (portable && problem.buckets > kPortableBuckets) return false;
  return steps_of(problem) <= Small::kSteps * Small::kWarps * (portable ? 1 : Small::kMaxCtas);
}

int ctas_for(const SortProblem& problem, bool portable) {
  constexpr int kCtaSteps = Small::kWarps;  // for a large sort too: shorter runs are faster
  const int most = !is_small(problem, portable) ? Large::kMaxCtas : portable ? 1 : Small::kMaxCtas;
  return static_cast<int>(std::clamp<int64_t>(ceil_div(steps_of(problem), kCtaSteps), 1, most));
}

}  // namespace

void load_sort_kernels(bool portable) {
  load_kernel(count_kernel, shared_bytes<Large>(kMaxExperts));
  load_kernel(place_kernel, shared_bytes<Large>(kMaxExperts));
  load_kernel(small_kernel, shared_bytes<Small>(portable ? kPortableBuckets : kMaxExperts));
}

size_t workspace_bytes(const SortProblem& problem, bool portable) {
  const int ctas = ctas_for(problem, portable);
  return ctas == 1 ? 0 : sizeof(int) * ctas * problem.buckets;
}

void run(const SortProblem& problem, const Placement& placement, void* workspace) {
  const bool portable = placement.stream.portable;
  const int max_ctas = placement.max_ctas();
  const int ctas = std::min(ctas_for(problem, portable), max_ctas > 0 ? max_ctas : INT32_MAX);
  SortParams params{problem, static_cast<int*>(workspace), tokens_per_step(problem)};
  if (is_small(problem, portable) && ctas == ctas_for(problem, portable)) {
    Grid grid = placement.grid(ctas, Small::kThreads, shared_bytes<Small>(problem.buckets));
    grid.cluster = ctas;
    grid.balances = true;
    params.tokens_per_warp *= std::max<int64_t>(ceil_div(steps_of(problem), ctas * Small::kWarps), 1);
    launch(small_kernel, grid, placement.stream, params);
    return;
  }
  params.tokens_per_warp *= ceil_div(steps_of(problem), ctas * Large::kWarps);
  const Grid grid = placement.grid(ctas, Large::kThreads, shared_bytes<Large>(problem.buckets));
  if (ctas > 1) launch(count_kernel, grid, placement.stream, params);
  launch(place_kernel, grid, placement.stream, params);
}

}  // namespace ng::gpu
