// A warp routes one token, and lane l keeps experts l, l + 32 ... in registers. Values are ranked as integer
// keys, so one warp reduction finds the best, and NaN, excluded experts and experts already taken each have a
// place in the order.
#include "cuda/moe/route.hpp"

#include <cmath>

#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kAtOnce = 8;  // of a lane's experts, whose loads are in flight together
constexpr uint32_t kSignBit = 0x80000000U;
static_assert(kMaxTopK <= kLanes, "each lane holds one of the chosen experts");

// These rank below the key of every number, minus infinity included.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kExcluded = 1;
constexpr uint32_t kNanKey = 2;

struct RouteParams : RouteProblem {
  Divisor group_size;
  int group_lanes_shift;  // log2 of the lanes that search one group
};

// A warp has each expert's score, each expert's key and each group's key.
__host__ __device__ constexpr int shared_words(int experts, int groups) { return 2 * experts + groups; }

__device__ __forceinline__ uint32_t key_of(float value) {
  if (isnan(value)) return kNanKey;
  if (value == 0.0F) return kSignBit;  // -0 ties with +0
  const uint32_t bits = __float_as_uint(value);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

// kNanKey comes back as a NaN.
__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float((key & kSignBit) != 0 ? key ^ kSignBit : ~key);
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

__device__ __forceinline__ float sigmoid(float value) { return 1.0F / (1.0F + expf(-value)); }

// ---- Logits

// Some of a lane's elements of a row, as they are stored. Nothing waits for them until a value is asked for.
template <int kCount>
class StoredRow {
 public:
  __device__ __forceinline__ StoredRow(const View& view, int part, int64_t row, int first)
      : dtype_(view.dtype) {
    if (!view.present() || part >= view.groups) return;
    const auto offset = [&](int i) {
      return view.offset(part, row, min(first + i * kLanes, static_cast<int>(view.cols) - 1));
    };
    if (dtype_ == NG_FLOAT32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits_[i] = static_cast<const uint32_t*>(view.data)[offset(i)];
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits_[i] = static_cast<const uint16_t*>(view.data)[offset(i)];
    }
  }

  // 0 for a row that does not exist.
  __device__ __forceinline__ float operator[](int i) const {
    return dtype_ == NG_FLOAT32 ? __uint_as_float(bits_[i]) : unpack_pair(bits_[i], dtype_).x;
  }

 private:
  ng_format dtype_;
  uint32_t bits_[kCount] = {};
};

// The same for a sum of parts.
template <int kCount>
class StoredLogits {
 public:
  __device__ __forceinline__ StoredLogits(const View& view, int64_t token, int first)
      : first_(view, 0, token, first) {
    if (view.groups == 1) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float* logit = static_cast<const float*>(view.data) + token * view.row_stride +
                           min(first + i * kLanes, static_cast<int>(view.cols) - 1);
#pragma unroll
      for (int part = 1; part < kMaxLogitParts; ++part) {
        if (part < view.groups) others_[i][part - 1] = logit[part * view.group_stride];
      }
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    float sum = first_[i];
#pragma unroll
    for (const float other : others_[i]) sum += other;
    return sum;
  }

 private:
  StoredRow<kCount> first_;
  float others_[kCount][kMaxLogitParts - 1] = {};
};

template <int kOwn>
__device__ __forceinline__ void load_logits(const RouteParams& params, int64_t token, float (&logits)[kOwn],
                                            float (&biases)[kOwn]) {
  constexpr int kCount = least(kOwn, kAtOnce);
#pragma unroll
  for (int first = 0; first < kOwn; first += kCount) {
    const int expert = lane_index() + first * kLanes;
    const StoredLogits<kCount> stored(params.logits, token, expert);
    const StoredRow<kCount> logit_bias(params.logit_bias, 0, 0, expert), bias(params.bias, 0, 0, expert);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      logits[first + i] = stored[i] + logit_bias[i];
      biases[first + i] = bias[i];
    }
  }
}

// ---- Scores

template <int kOwn>
__device__ __forceinline__ void score(ng_scoring scoring, int own_experts, const float (&logits)[kOwn],
                                      float (&scores)[kOwn]) {
  if (scoring == NG_SIGMOID) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) scores[i] = sigmoid(logits[i]);
  } else if (scoring == NG_SQRT_SOFTPLUS) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      scores[i] = sqrtf(logits[i] > kLinearSoftplus ? logits[i] : log1pf(expf(logits[i])));
  } else {
    // A lane's places past the last expert repeat that one.
    uint32_t largest_key = kNanKey;
#pragma unroll
    for (const float logit : logits) largest_key = max(largest_key, key_of(logit));
    const float largest = value_of(__reduce_max_sync(kWholeWarp, largest_key));
    float total = 0.0F;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      scores[i] = expf(logits[i] - largest);
      if (i < own_experts) total += scores[i];
    }
    total = warp_sum(total);
#pragma unroll
    for (float& value : scores) value /= total;
  }
}

// ---- Groups

__device__ __forceinline__ void rank_groups(const RouteParams& params, const uint32_t* keys,
                                            uint32_t* group_keys) {
  const int size = params.group_size.value, lanes = 1 << params.group_lanes_shift;
#pragma unroll 1
  for (int first = 0; first < params.groups; first += kLanes >> params.group_lanes_shift) {
    const int group = min(first + (lane_index() >> params.group_lanes_shift), params.groups - 1);
    uint32_t best = kTaken, second = kTaken;
#pragma unroll 4
    for (int index = lane_index() & (lanes - 1); index < size; index += lanes) {
      const uint32_t key = keys[group * size + index];
      second = max(second, min(best, key));
      best = max(best, key);
    }
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      const uint32_t other_best = __shfl_xor_sync(kWholeWarp, best, step);
      second = max(max(second, __shfl_xor_sync(kWholeWarp, second, step)), min(best, other_best));
      best = max(best, other_best);
    }
    const bool by_best = size == 1 || params.group_scoring == NG_GROUP_MAX;
    group_keys[group] = by_best ? best : key_of(value_of(best) + value_of(second));
  }
}

template <int kOwn>
__device__ __forceinline__ void exclude_weak_groups(const RouteParams& params, int own_experts,
                                                    uint32_t (&keys)[kOwn], uint32_t* memory) {
  uint32_t* group_keys = memory + params.logits.cols;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (i < own_experts) memory[lane_index() + i * kLanes] = keys[i];
  }
  __syncwarp();
  rank_groups(params, memory, group_keys);
  __syncwarp();
  uint32_t* better_groups = memory;
#pragma unroll 1
  for (int group = lane_index(); group < params.groups; group += kLanes) {
    const uint32_t own = group_keys[group];
    uint32_t better = 0;
#pragma unroll 4
    for (int other = 0; other < params.groups; ++other)
      better += group_keys[other] > own || (group_keys[other] == own && other < group) ? 1 : 0;
    better_groups[group] = better;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (i < own_experts &&
        better_groups[params.group_size.quotient(lane_index() + i * kLanes)] >= params.top_groups)
      keys[i] = kExcluded;
  }
}

// ---- The choice

// Returns the lowest expert that holds the largest key, and marks it as taken.
template <int kOwn>
__device__ __forceinline__ int take_best(uint32_t (&keys)[kOwn], int lane) {
  uint32_t own_key = kTaken;
#pragma unroll
  for (const uint32_t key : keys) own_key = max(own_key, key);
  const uint32_t best_key = __reduce_max_sync(kWholeWarp, own_key);
  int own_expert = kMaxExperts;
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    own_expert = min(own_expert, keys[i] == best_key ? lane + i * kLanes : kMaxExperts);
  const int best = __reduce_min_sync(kWholeWarp, own_expert);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (lane + i * kLanes == best) keys[i] = kTaken;
  }
  return best;
}

__device__ __forceinline__ void store_choice(const RouteParams& params, int64_t token, int slot, int expert,
                                             float weight) {
  if (params.weights.present())
    static_cast<float*>(params.weights.data)[params.weights.offset(0, token, slot)] = weight;
  if (params.ids.present())
    static_cast<int32_t*>(params.ids.data)[params.ids.offset(0, token, slot)] = expert;
  const LayerRouting& layers = params.layers;
  if (layers.ids == nullptr) return;
  const View& map = layers.expert_map;
  const int64_t local = map.present() ? load_integer(map, expert * map.col_stride) : expert;
  layers.ids[token * (params.top_k + 1) + slot] =
      local >= 0 && local < layers.experts ? static_cast<int>(local) : -1;
  layers.weights[token * (params.top_k + 1) + slot] = weight;
}

template <int kOwn>
__device__ __forceinline__ void route_token(const RouteParams& params, int64_t token, uint32_t* memory) {
  const int lane = lane_index(), experts = static_cast<int>(params.logits.cols);
  const int own_experts = ceil_div(experts - lane, kLanes);
  const LayerRouting& layers = params.layers;
  const StoredLogits<1> gate_logit(layers.gate_logits, token, 0);
  float logits[kOwn], biases[kOwn], scores[kOwn];
  load_logits(params, token, logits, biases);
  score(params.scoring, own_experts, logits, scores);

  uint32_t keys[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    keys[i] = i < own_experts ? key_of(params.ranks_logits() ? logits[i] : scores[i] + biases[i]) : kTaken;
    if (i < own_experts) memory[lane + i * kLanes] = __float_as_uint(scores[i]);
  }
  if (params.groups > 1) exclude_weak_groups(params, own_experts, keys, memory + experts);

  int chosen = 0;
#pragma unroll 1
  for (int slot = 0; slot < params.top_k; ++slot) {
    const int best = take_best(keys, lane);
    if (lane == slot) chosen = best;
  }
  __syncwarp();
  float weight = lane < params.top_k ? __uint_as_float(memory[chosen]) : 0.0F;
  if (params.renormalize) weight /= warp_sum(weight) + 1e-20F;
  if (lane < params.top_k) store_choice(params, token, lane, chosen, weight * params.scale);
  if (lane == 0 && layers.ids != nullptr) {
    const int64_t slot = token * (params.top_k + 1) + params.top_k;
    layers.ids[slot] = layers.shared_id;
    layers.weights[slot] = layers.gate_logits.present() ? sigmoid(gate_logit[0]) : 1.0F;
  }
  __syncwarp();
}

__device__ __forceinline__ void prefetch(const View& row) {
  const int64_t col = threadIdx.x * (kMaxExperts / (kWarps * kLanes));
  if (col < row.cols)
    ptx::prefetch_l2(static_cast<const uint8_t*>(row.data) +
                     col * row.col_stride * (row.dtype == NG_FLOAT32 ? 4 : 2));
}

template <int kOwn>
__global__ void __launch_bounds__(kWarps* kLanes) route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ uint32_t shared_memory[];
  // The router has waited for the call's inputs, so the next kernel would wait only for this call's own.
  if (params.layers.follows_router) ptx::griddepcontrol_launch_dependents();
  prefetch(params.bias);
  prefetch(params.logit_bias);
  const int warp = warp_index();
  uint32_t* memory = shared_memory + warp * shared_words(static_cast<int>(params.logits.cols), params.groups);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
#pragma unroll 1
  for (int64_t token = int64_t{blockIdx.x} * kWarps + warp; token < params.logits.rows;
       token += int64_t{gridDim.x} * kWarps)
    route_token<kOwn>(params, token, memory);
}

struct RouteKernel {
  int most_experts;
  void (*function)(RouteParams);
};

template <int... kOwn>
constexpr std::array<RouteKernel, sizeof...(kOwn)> kernels_for() {
  return {{{kOwn * kLanes, route_kernel<kOwn>}...}};
}

const auto kKernels = kernels_for<4, 8, 16, kMaxExperts / kLanes>();

constexpr int shared_bytes(int experts, int groups) { return kWarps * shared_words(experts, groups) * 4; }

}  // namespace

void load_route_kernels() {
  for (const auto& [experts, function] : kKernels) load_kernel(function, shared_bytes(experts, experts));
}

void run(const RouteProblem& problem, const Placement& placement, void* /*workspace*/) {
  if (problem.logits.rows == 0) return;
  const auto experts = static_cast<int>(problem.logits.cols);
  const auto group_lanes = static_cast<unsigned>(std::max(kLanes / problem.groups, 1));
  const RouteParams params{problem, Divisor::of(experts / problem.groups),
                           static_cast<int>(std::bit_width(group_lanes)) - 1};
  Grid grid = limited_grid(ceil_div(problem.logits.rows, kWarps), kWarps * kLanes, placement.max_ctas());
  grid.shared_bytes = shared_bytes(experts, problem.groups);
  const auto fits = [&](const RouteKernel& kernel) { return experts <= kernel.most_experts; };
  launch(std::find_if(kKernels.begin(), kKernels.end(), fits)->function, grid, placement.stream, params);
}

}  // namespace ng::gpu
