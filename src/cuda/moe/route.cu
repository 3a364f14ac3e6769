// A warp routes one token. Values are ranked as integer keys, so one warp reduction finds the best, and NaN,
// excluded experts and experts already taken each have a place in the order.
#include "cuda/moe/route.hpp"

#include <cmath>

#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

constexpr int kWarps = 4;
constexpr uint32_t kSignBit = 0x80000000U;
static_assert(kMaxTopK <= kLanes, "each lane holds one of the chosen experts");

// These rank below the key of every number, minus infinity included.
constexpr uint32_t kTaken = 0;
constexpr uint32_t kExcluded = 1;
constexpr uint32_t kNanKey = 2;

constexpr int shared_bytes(int experts, int groups) {
  return kWarps * (experts + groups) * static_cast<int>(sizeof(uint32_t));
}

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

// Returns the lowest index that holds the largest key, and marks it as taken. A lane touches only the keys
// whose index it equals modulo 32, so calls need no barrier between them.
__device__ __forceinline__ int take_best(uint32_t* keys, int count, int lane) {
  uint32_t own_key = kTaken;
  int own_index = count;
  for (int index = lane; index < count; index += kLanes) {
    if (keys[index] > own_key) {
      own_key = keys[index];
      own_index = index;
    }
  }
  const uint32_t best_key = __reduce_max_sync(kWholeWarp, own_key);
  const int best_index = __reduce_min_sync(kWholeWarp, own_key == best_key ? own_index : count);
  if (own_index == best_index) keys[best_index] = kTaken;
  return best_index;
}

// The key of the sum of a group's two best values, or of its only one.
__device__ __forceinline__ uint32_t key_of_group(const uint32_t* keys, int size) {
  uint32_t best = kTaken;
  uint32_t second = kTaken;
  for (int index = 0; index < size; ++index) {
    second = max(second, min(best, keys[index]));
    best = max(best, keys[index]);
  }
  return size == 1 ? best : key_of(value_of(best) + value_of(second));
}

__device__ __forceinline__ void exclude_weak_groups(const RouteProblem& problem, uint32_t* keys, int experts,
                                                    int lane) {
  uint32_t* group_keys = keys + experts;
  const int size = experts / problem.groups;
  __syncwarp();
  for (int group = lane; group < problem.groups; group += kLanes) {
    group_keys[group] = key_of_group(keys + group * size, size);
  }
  for (int kept = 0; kept < problem.top_groups; ++kept) take_best(group_keys, problem.groups, lane);
  __syncwarp();
  for (int expert = lane; expert < experts; expert += kLanes) {
    if (group_keys[expert / size] != kTaken) keys[expert] = kExcluded;
  }
}

// Turns one token's logits into probabilities.
class Scorer {
 public:
  __device__ Scorer(ng_scoring scoring, const uint32_t* logit_keys, int experts, int lane)
      : softmax_(scoring == NG_SOFTMAX) {
    if (!softmax_) return;
    uint32_t largest = kNanKey;
    for (int expert = lane; expert < experts; expert += kLanes) largest = max(largest, logit_keys[expert]);
    largest_ = value_of(__reduce_max_sync(kWholeWarp, largest));
    for (int expert = lane; expert < experts; expert += kLanes) {
      total_ += expf(value_of(logit_keys[expert]) - largest_);
    }
    total_ = warp_sum(total_);
  }

  __device__ float operator()(float logit) const {
    return softmax_ ? expf(logit - largest_) / total_ : 1.0F / (1.0F + expf(-logit));
  }

 private:
  bool softmax_;
  float largest_ = 0.0F;
  float total_ = 0.0F;
};

__global__ void __launch_bounds__(kWarps* kLanes) route_kernel(const __grid_constant__ RouteProblem problem) {
  extern __shared__ uint32_t shared_keys[];
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const int experts = static_cast<int>(problem.logits.cols);
  const int top_k = static_cast<int>(problem.ids.cols);
  const int64_t token = static_cast<int64_t>(blockIdx.x) * kWarps + warp;
  uint32_t* keys = shared_keys + warp * (experts + problem.groups);
  const auto logit = [&](int expert) {
    return load_float(problem.logits, problem.logits.offset(0, token, expert));
  };

  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  if (token >= problem.logits.rows) return;

#pragma unroll 4
  for (int expert = lane; expert < experts; expert += kLanes) keys[expert] = key_of(logit(expert));
  const Scorer probability(problem.scoring, keys, experts, lane);

  // A plain softmax ranks by the logits, which stay distinct where their probabilities underflow.
  if (problem.scoring != NG_SOFTMAX || problem.bias.present() || problem.groups > 1) {
    for (int expert = lane; expert < experts; expert += kLanes) {
      const float bias =
          problem.bias.present() ? load_float(problem.bias, problem.bias.offset(0, 0, expert)) : 0.0F;
      keys[expert] = key_of(probability(value_of(keys[expert])) + bias);
    }
  }
  if (problem.groups > 1) exclude_weak_groups(problem, keys, experts, lane);

  int chosen = 0;
  for (int slot = 0; slot < top_k; ++slot) {
    const int best = take_best(keys, experts, lane);
    if (lane == slot) chosen = best;
  }

  float weight = lane < top_k ? probability(logit(chosen)) : 0.0F;
  if (problem.renormalize) weight /= warp_sum(weight) + 1e-20F;
  if (lane < top_k) {
    static_cast<float*>(problem.weights.data)[problem.weights.offset(0, token, lane)] =
        weight * problem.scale;
    static_cast<int32_t*>(problem.ids.data)[problem.ids.offset(0, token, lane)] = chosen;
  }
}

}  // namespace

void load_route_kernels() { load_kernel(route_kernel, shared_bytes(kMaxExperts, kMaxExperts)); }

void run(const RouteProblem& problem, const Placement& placement, void* /*workspace*/) {
  if (problem.logits.rows == 0 || problem.ids.cols == 0) return;
  const Grid grid{dim3(static_cast<unsigned>(ceil_div(problem.logits.rows, kWarps))), dim3(kWarps * kLanes),
                  shared_bytes(static_cast<int>(problem.logits.cols), problem.groups)};
  launch(route_kernel, grid, placement.stream, problem);
}

}  // namespace ng::gpu
