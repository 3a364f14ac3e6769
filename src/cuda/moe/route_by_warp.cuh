// A warp routes one token. That takes longer than a CTA would, but far fewer instructions, which is what
// counts in a large batch. Lane i has experts i, i + 32 and so on.
#pragma once

#include "cuda/moe/route_top_k.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu::route::by_warp {

inline constexpr int kWarps = 4;

// A warp's part of shared memory. `padded` is the experts, up to a whole number of warps.
struct Token {
  int experts, padded;
  float* scores;  // at first the logits
  uint32_t* keys;
  TopKRoom& room;
};

NG_HOST_DEVICE constexpr int warp_bytes(int padded) { return 2 * padded * 4 + TopKRoom::bytes(padded); }
constexpr int shared_bytes(int padded) { return kWarps * warp_bytes(padded); }

// Adds a row of `table` to the scores, or starts them with it. Past the last expert it is 0.
template <bool kFirst>
__device__ __forceinline__ void add_row(const Token& token, const Table& table, int64_t row, int64_t offset) {
  constexpr int kInFlight = 8;
  const auto add = [&](auto element, auto value_of) {
    const uint8_t* own = table.at(row, own_lane()) + offset;
#pragma unroll 1
    for (int first = own_lane(); first < token.padded; first += kInFlight * kLanes) {
      uint32_t bits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, own += kLanes * table.col_bytes)
        bits[i] = first + i * kLanes < token.experts ? *reinterpret_cast<const decltype(element)*>(own) : 0;
#pragma unroll
      for (int i = 0; i < kInFlight && first + i * kLanes < token.padded; ++i) {
        float& score = token.scores[first + i * kLanes];
        score = kFirst ? value_of(bits[i]) : score + value_of(bits[i]);
      }
    }
  };
  if (table.dtype == NG_FLOAT32) return add(uint32_t{}, [](uint32_t bits) { return __uint_as_float(bits); });
  add(uint16_t{}, [&](uint32_t bits) { return unpack_pair(bits, table.dtype).x; });
}

__device__ __forceinline__ void load_logits(const RouteParams& params, const Token& token, int64_t row) {
  add_row<true>(token, params.logits, row, 0);
#pragma unroll 1
  for (int part = 1; part < params.parts; ++part)
    add_row<false>(token, params.logits, row, part * params.part_bytes);
  if (params.logit_bias.present()) add_row<false>(token, params.logit_bias, 0, 0);
}

template <Scoring kScoring>
__device__ __forceinline__ void score_experts(const RouteParams& params, const Token& token) {
  const int experts = token.experts;
  Total total;
  if constexpr (kScoring == Scoring::kSoftmax) {
#pragma unroll 1
    for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
      const Total part = Total::of_logits(token.scores[expert], expert < experts);
      if (expert / kLanes == own_lane()) total = part;
    }
    total = Total::of_parts(total);
  }
#pragma unroll 4
  for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
    const Stored bias(params.bias, 0, expert, expert < experts && kScoring != Scoring::kLogit);
    const float logit = token.scores[expert];
    const float score = token.scores[expert] =
        kScoring == Scoring::kSoftmax ? total.share_of(logit) : score_of<kScoring>(logit);
    token.keys[expert] =
        expert < experts ? key_of_expert<kScoring>(params, logit, score, bias.value()) : kNoKey;
  }
  __syncwarp();
}

__device__ __forceinline__ void exclude_weak_groups(const RouteParams& params, const Token& token) {
  auto* group_keys = reinterpret_cast<uint32_t*>(token.room.candidates());  // which are not listed yet
#pragma unroll 1
  for (int group = 0; group < params.groups; ++group)
    group_keys[group] = key_of_group(params, token.keys, group);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < params.groups; first += kLanes) {
    const int group = first + own_lane();
    const unsigned weak =
        __ballot_sync(kWholeWarp, group < params.groups && !is_strong(params, group_keys, group));
#pragma unroll 1
    for (int expert = own_lane(); expert < token.padded; expert += kLanes) {
      const auto bit = static_cast<unsigned>(params.group_size.quotient(expert) - first);
      if (bit < kLanes && (weak >> bit & 1) != 0) token.keys[expert] = kExcluded;
    }
  }
  __syncwarp();
}

template <Scoring kScoring>
__global__ void __launch_bounds__(kWarps* kLanes, 8) kernel(const __grid_constant__ RouteParams params) {
  const int warp = warp_index(), padded = round_up(params.experts, kLanes);
  auto* words = reinterpret_cast<uint32_t*>(memory + warp * warp_bytes(padded));
  const Token token{params.experts, padded, reinterpret_cast<float*>(words), words + padded,
                    *reinterpret_cast<TopKRoom*>(words + 2 * padded)};
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

#pragma unroll 1
  for (int64_t row = blockIdx.x * kWarps + warp; row < params.tokens; row += gridDim.x * kWarps) {
    load_logits(params, token, row);
    score_experts<kScoring>(params, token);
    if (kScoring != Scoring::kLogit && params.groups > 1) exclude_weak_groups(params, token);
    const Results results(params, row);
    const Choice own = choose_experts(token.keys, padded, params.top_k, token.room);
    results.store<kScoring>(params, own, LocalId(params, own.expert, true).value(params),
                            token.scores[own.expert]);
    __syncwarp();
  }
}

}  // namespace ng::gpu::route::by_warp
