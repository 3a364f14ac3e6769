// A CTA routes one token, with a thread for each expert. In decode this is all latency, so every step is
// spread over the threads, and few depend on another: the best of each of 32 segments set a bar, and only the
// experts that reach it are ranked. Values are ranked as integer keys, in which NaN and excluded experts each
// have a place.
#include "cuda/moe/route.hpp"

#include <cfloat>
#include <cmath>

#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu {
namespace {

constexpr uint32_t kSignBit = 0x80000000U;
static_assert(kMaxTopK <= kLanes && kMaxExperts <= kLanes * kLanes);

// These rank below the key of every number, minus infinity included.
constexpr uint32_t kNoKey = 0;
constexpr uint32_t kExcluded = 1;
constexpr uint32_t kNanKey = 2;

struct RouteParams : RouteProblem {
  Divisor group_size;
  int segment_shift;  // log2 of the experts in one
};

struct alignas(16) Candidate {
  uint32_t key;
  int expert, local;  // the second among a block's own, or -1
  float score;
};

struct Shared {
  uint32_t segment_keys[kLanes];
  float2 softmax_parts[kLanes];  // each warp's largest logit, and its sum relative to that
  uint2 bar;                     // a key, and the last segment in which it is enough
  int count;
  Candidate chosen[kMaxTopK];
};

// A Candidate for each thread follows. Until they are known, it holds the experts' keys and then the groups'.
extern __shared__ __align__(16) uint8_t memory[];

__device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(memory); }

template <class Element>
__device__ __forceinline__ Element* room() {
  return reinterpret_cast<Element*>(memory + sizeof(Shared));
}

__device__ __forceinline__ int own_lane() { return static_cast<int>(threadIdx.x % kLanes); }
__device__ __forceinline__ int warps() { return static_cast<int>(blockDim.x / kLanes); }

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

// The first of equal keys is the best.
__device__ __forceinline__ bool beats(uint32_t key, int place, uint32_t other_key, int other_place) {
  return key > other_key || (key == other_key && place < other_place);
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// Never minus infinity or NaN.
__device__ __forceinline__ float warp_max(float value) {
  return value_of(__reduce_max_sync(kWholeWarp, key_of(fmaxf(value, -FLT_MAX))));
}

__device__ __forceinline__ float sigmoid(float value) { return 1.0F / (1.0F + expf(-value)); }

// An element as it is stored in its parts, or 0. Nothing waits for it until its value is asked for.
template <int kParts>
class Stored {
 public:
  __device__ __forceinline__ Stored(const View& view, int64_t row, int col, bool wanted)
      : dtype_(view.dtype) {
    const int64_t offset = row * view.row_stride + col * view.col_stride;
    if (!wanted || !view.present()) return;
    if (dtype_ != NG_FLOAT32) {
      bits_[0] = static_cast<const uint16_t*>(view.data)[offset];
      return;
    }
#pragma unroll
    for (int part = 0; part < kParts && part < view.groups; ++part)
      bits_[part] = static_cast<const uint32_t*>(view.data)[offset + part * view.group_stride];
  }

  __device__ __forceinline__ float value() const {
    float sum = dtype_ == NG_FLOAT32 ? __uint_as_float(bits_[0]) : unpack_pair(bits_[0], dtype_).x;
#pragma unroll
    for (int part = 1; part < kParts; ++part) sum += __uint_as_float(bits_[part]);
    return sum;
  }

 private:
  ng_format dtype_;
  uint32_t bits_[kParts] = {};
};

// ---- The steps, each by the whole CTA

__device__ __forceinline__ float softmax(float logit, bool exists, int warp) {
  const float own_largest = warp_max(exists ? logit : -INFINITY);
  shared().softmax_parts[warp] = {own_largest, warp_sum(exists ? expf(logit - own_largest) : 0.0F)};
  __syncthreads();
  const float2 part = own_lane() < warps() ? shared().softmax_parts[own_lane()] : float2{-FLT_MAX, 0.0F};
  const float largest = warp_max(part.x);
  return expf(logit - largest) / warp_sum(part.y * expf(part.x - largest));
}

__device__ __forceinline__ bool is_in_strong_group(const RouteParams& params, uint32_t key, int warp) {
  uint32_t *keys = room<uint32_t>(), *group_keys = keys + blockDim.x;
  const int size = params.group_size.value;
  keys[threadIdx.x] = key;
  __syncthreads();
#pragma unroll 1
  for (int group = warp; group < params.groups; group += warps()) {
    uint32_t own_best = kNoKey, own_second = kNoKey;
#pragma unroll 1
    for (int index = own_lane(); index < size; index += kLanes) {
      const uint32_t other = keys[group * size + index];
      own_second = max(own_second, min(own_best, other));
      own_best = max(own_best, other);
    }
    const uint32_t best = __reduce_max_sync(kWholeWarp, own_best);
    const uint32_t lower = __reduce_max_sync(kWholeWarp, own_best == best ? own_second : own_best);
    const uint32_t second = __popc(__ballot_sync(kWholeWarp, own_best == best)) > 1 ? best : lower;
    const bool by_best = size == 1 || params.group_scoring == NG_GROUP_MAX;
    group_keys[group] = by_best ? best : key_of(value_of(best) + value_of(second));
  }
  __syncthreads();
  const int own = min(params.group_size.quotient(threadIdx.x), params.groups - 1);
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < params.groups; ++group)
    better += beats(group_keys[group], group, group_keys[own], own);
  return better < params.top_groups;
}

// Afterwards the top_k-th best segment's key is the bar. Returns whether any thread's `flag` is set.
__device__ __forceinline__ bool set_bar(const RouteParams& params, uint32_t key, bool flag, int warp) {
  const int size = 1 << params.segment_shift, lane = own_lane();
#pragma unroll 1
  for (int step = 1; step < size; step *= 2) key = max(key, __shfl_xor_sync(kWholeWarp, key, step));
  if (lane % size == 0) shared().segment_keys[threadIdx.x >> params.segment_shift] = key;
  const bool any = __syncthreads_or(flag) != 0;
  const uint32_t own = shared().segment_keys[lane];
#pragma unroll 2
  for (int segment = warp; segment < kLanes; segment += warps()) {
    const uint32_t other = shared().segment_keys[segment];
    if (__popc(__ballot_sync(kWholeWarp, beats(own, lane, other, segment))) == params.top_k - 1 && lane == 0)
      shared().bar = {other, static_cast<uint32_t>(segment)};
  }
  if (threadIdx.x == 0) shared().count = 0;
  __syncthreads();
  return any;
}

// Afterwards `chosen` holds the best, in order.
__device__ __forceinline__ void rank_candidates(const RouteParams& params, const Candidate& own, int warp) {
  Candidate* candidates = room<Candidate>();
  const uint2 bar = shared().bar;
  if (own.key != kNoKey && !beats(bar.x, bar.y, own.key, threadIdx.x >> params.segment_shift))
    candidates[atomicAdd(&shared().count, 1)] = own;
  __syncthreads();
  const int count = shared().count;
#pragma unroll 1
  for (int index = warp; index < count; index += warps()) {
    const Candidate candidate = candidates[index];
    int better = 0;
#pragma unroll 1
    for (int other = own_lane(); other < count; other += kLanes)
      better += beats(candidates[other].key, candidates[other].expert, candidate.key, candidate.expert);
    const int rank = __reduce_add_sync(kWholeWarp, better);
    if (rank < params.top_k && own_lane() == 0) shared().chosen[rank] = candidate;
  }
  __syncthreads();
}

// ---- The result, by one warp

// Where a softmax is renormalised its total cancels, and the scores are still logits.
__device__ __forceinline__ bool skips_total(const RouteParams& params) {
  return params.ranks_logits() && params.renormalize;
}

__device__ __forceinline__ void store_choices(const RouteParams& params, int64_t token, bool has_nan,
                                              float gate_logit) {
  const int slot = own_lane();
  const Candidate own = shared().chosen[min(slot, params.top_k - 1)];
  float weight = !skips_total(params) ? own.score
                 : has_nan            ? NAN
                                      : expf(own.score - shared().chosen[0].score);
  if (params.renormalize) weight /= warp_sum(slot < params.top_k ? weight : 0.0F) + 1e-20F;
  weight *= params.scale;
  const LayerRouting& layers = params.layers;
  const float shared_weight = layers.gate_logits.present() ? sigmoid(gate_logit) : 1.0F;
  if (slot >= params.top_k) return;
  if (layers.ids != nullptr) {
    const int64_t first = token * (params.top_k + 1);
    layers.ids[first + slot] = own.local;
    layers.weights[first + slot] = weight;
    if (slot == 0) {
      layers.ids[first + params.top_k] = layers.shared_id;
      layers.weights[first + params.top_k] = shared_weight;
    }
  }
  if (params.weights.present())
    static_cast<float*>(params.weights.data)[params.weights.offset(0, token, slot)] = weight;
  if (params.ids.present())
    static_cast<int32_t*>(params.ids.data)[params.ids.offset(0, token, slot)] = own.expert;
}

__global__ void __launch_bounds__(kMaxExperts) route_kernel(const __grid_constant__ RouteParams params) {
  const LayerRouting& layers = params.layers;
  const int expert = static_cast<int>(threadIdx.x), warp = warp_index();
  const bool exists = expert < params.logits.cols;
  if (expert < kLanes && expert << params.segment_shift >= blockDim.x) shared().segment_keys[expert] = kNoKey;
  // The router has waited for the call's inputs, so this kernel and the next wait only for this call's own.
  if (!layers.follows_router) ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const Stored<1> bias(params.bias, 0, expert, exists), logit_bias(params.logit_bias, 0, expert, exists);
  const View& map = layers.expert_map;
  const int64_t local = exists && map.present() ? load_integer(map, expert * map.col_stride) : expert;

  ptx::griddepcontrol_wait();

#pragma unroll 1
  for (int64_t token = blockIdx.x; token < params.logits.rows; token += gridDim.x) {
    const Stored<kMaxLogitParts> logit(params.logits, token, expert, exists);
    const Stored<kMaxLogitParts> gate_logit(layers.gate_logits, token, 0, warp == 0);
    const float value = logit.value() + logit_bias.value();

    Candidate own{kNoKey, expert, local >= 0 && local < layers.experts ? static_cast<int>(local) : -1, value};
    if (params.scoring == NG_SIGMOID) own.score = sigmoid(value);
    if (params.scoring == NG_SQRT_SOFTPLUS)
      own.score = sqrtf(value > kLinearSoftplus ? value : log1pf(expf(value)));
    if (params.scoring == NG_SOFTMAX && !skips_total(params)) own.score = softmax(value, exists, warp);
    if (exists) own.key = key_of(params.ranks_logits() ? value : own.score + bias.value());
    if (params.groups > 1 && !is_in_strong_group(params, own.key, warp) && exists) own.key = kExcluded;

    const bool has_nan = set_bar(params, own.key, own.key == kNanKey, warp);
    rank_candidates(params, own, warp);
    if (warp == 0) store_choices(params, token, has_nan, gate_logit.value());
  }
}

constexpr int shared_bytes(int threads) {
  return static_cast<int>(sizeof(Shared) + threads * sizeof(Candidate));
}

}  // namespace

void load_route_kernels() { load_kernel(route_kernel, shared_bytes(kMaxExperts)); }

void run(const RouteProblem& problem, const Placement& placement, void* /*workspace*/) {
  const int64_t tokens = problem.logits.rows;
  if (tokens == 0) return;
  const auto experts = static_cast<int>(problem.logits.cols);
  const int threads = round_up(experts, kLanes);
  const RouteParams params{problem, Divisor::of(experts / problem.groups),
                           static_cast<int>(std::bit_width(static_cast<unsigned>(threads / kLanes - 1)))};
  Grid grid = limited_grid(std::min<int64_t>(tokens, 16 * placement.sms), threads, placement.max_ctas());
  grid.shared_bytes = shared_bytes(threads);
  launch(route_kernel, grid, placement.stream, params);
}

}  // namespace ng::gpu
