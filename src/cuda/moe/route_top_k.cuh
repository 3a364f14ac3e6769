// A warp finds the best top_k of a token's keys. Lane i looks at experts i, i + 32 and so on. The lanes' best
// keys set a bar, and only the few experts that reach it are ranked, so the time hardly depends on top_k.
#pragma once

#include "cuda/moe/route_steps.cuh"

namespace ng::gpu::route {

// The larger is the better: a key, and then the lower expert.
using Candidate = uint64_t;

// In shared memory. A Candidate for each expert follows.
struct alignas(16) TopKRoom {
  static constexpr int kAtOnce = 4;  // keys or candidates that a lane loads

  uint32_t lane_keys[kLanes];
  int chosen[kMaxTopK];

  __device__ __forceinline__ Candidate* candidates() { return reinterpret_cast<Candidate*>(this + 1); }

  NG_HOST_DEVICE static constexpr int bytes(int padded) {
    return static_cast<int>(sizeof(TopKRoom) + (padded + kAtOnce) * sizeof(Candidate));
  }
};

// By the carry. The compiler would make a chain of selections, three times as long.
__device__ __forceinline__ void count_if_greater(int& count, uint32_t key, uint32_t own) {
  asm("{\n.reg .u32 sum;\nadd.cc.u32 sum, %1, %2;\naddc.u32 %0, %0, 0;\n}"
      : "+r"(count)
      : "r"(key), "r"(~own));
}

// Calls visit(key, expert) for the lane's experts in order, and perhaps for some more with kNoKey.
template <class Visit>
__device__ __forceinline__ void for_own_keys(const uint32_t* keys, int padded, Visit visit) {
  int first = 0;
#pragma unroll 1
  do {
    uint32_t own[TopKRoom::kAtOnce];
#pragma unroll
    for (int i = 0; i < TopKRoom::kAtOnce; ++i)
      own[i] = first + i * kLanes < padded ? keys[first + i * kLanes + own_lane()] : kNoKey;
#pragma unroll
    for (int i = 0; i < TopKRoom::kAtOnce; ++i) visit(own[i], first + i * kLanes + own_lane());
    first += TopKRoom::kAtOnce * kLanes;
  } while (first < padded);
}

// The top_k-th best of the lanes' best keys.
__device__ __forceinline__ uint32_t find_bar(uint32_t own, int top_k, TopKRoom& room) {
  room.lane_keys[own_lane()] = own;
  __syncwarp();
  int better[2] = {};
#pragma unroll
  for (int i = 0; i < kLanes / 4; ++i) {
    const uint4 four = reinterpret_cast<const uint4*>(room.lane_keys)[i];
    for (const uint32_t other : {four.x, four.y, four.z, four.w}) count_if_greater(better[i % 2], other, own);
  }
  return __reduce_min_sync(kWholeWarp, better[0] + better[1] < top_k ? own : ~0U);
}

// Returns how many there are. After top_k of them an expert must beat the bar, which keeps a row of equal
// logits quick.
__device__ __forceinline__ int list_candidates(const uint32_t* keys, int padded, int top_k, uint32_t bar,
                                               TopKRoom& room) {
  int count = 0;
  for_own_keys(keys, padded, [&](uint32_t key, int expert) {
    const unsigned reach = __ballot_sync(kWholeWarp, key >= bar), beat = __ballot_sync(kWholeWarp, key > bar);
    const unsigned listed = count < top_k ? reach : beat, own = 1U << own_lane();
    if ((listed & own) != 0)
      room.candidates()[count + __popc(listed & (own - 1))] = Candidate{key} << 32 | ~unsigned(expert);
    count += __popc(listed);
  });
  if (own_lane() < TopKRoom::kAtOnce) room.candidates()[count + own_lane()] = 0;
  __syncwarp();
  return count;
}

// `padded` is the experts, up to a whole number of warps.
__device__ __forceinline__ Choice choose_experts(const uint32_t* keys, int padded, int top_k,
                                                 TopKRoom& room) {
  uint32_t own_best = kNoKey;
  bool has_nan = false;
  for_own_keys(keys, padded, [&](uint32_t key, int) {
    own_best = max(own_best, key);
    has_nan |= key == kNanKey;
  });
  const int count = list_candidates(keys, padded, top_k, find_bar(own_best, top_k, room), room);
  int first = 0;
#pragma unroll 1
  do {
    const Candidate own = room.candidates()[min(first + own_lane(), count)];
    int better = 0, other = 0;
#pragma unroll 1
    do {
      const auto* others = reinterpret_cast<const ulonglong2*>(room.candidates() + other);
      better += (others[0].x > own) + (others[0].y > own) + (others[1].x > own) + (others[1].y > own);
    } while ((other += TopKRoom::kAtOnce) < count);
    if (better < top_k) room.chosen[better] = static_cast<int>(~own);
  } while ((first += kLanes) < count);
  __syncwarp();
  return {room.chosen[min(own_lane(), top_k - 1)], __any_sync(kWholeWarp, has_nan) != 0};
}

}  // namespace ng::gpu::route
