// The combine: the sum of some tokens' expert outputs over top-k, in slot order and FP32. The operand warp
// loads those of the live pairs, and each consumer warp sums a token's 256 columns.
#pragma once

#include "cuda/sm90/epilogue/expert_outputs.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

inline constexpr int kOutputVectors = kExpertOutputBytes / 16;  // one for each lane

// Where few pairs are live, as under expert parallelism, one stage holds the outputs of all a ticket's
// tokens.
__device__ __forceinline__ int tokens_in_stage(const MoeParams& params, const Work& work,
                                               const LivePairs& live) {
  const bool all_fit = live.count * kExpertOutputBytes <= params.stages.stage_bytes;
  return uniform(all_fit ? work.rows : params.schedule.stage_tokens.value);
}

// ---- The loads. A stage holds the live outputs of some consecutive tokens, in one N tile.

__device__ __forceinline__ const uint8_t* outputs_from(const MoeParams& params, const Work& work, int tile,
                                                       const LivePairs& live, int token) {
  return expert_outputs_at(params, work, tile) +
         (live.first_rank + live.before_token[token]) * kExpertOutputBytes;
}

__device__ __forceinline__ void load_expert_outputs(const MoeParams& params, const Work& work, int tile,
                                                    const LivePairs& live, ProducerStage& stage) {
  const int tokens = uniform(work.rows), step = tokens_in_stage(params, work, live);
  if (step == tokens) stage.loaded += uniform(work.stages) - 1;  // the scheduler has counted them all
#pragma unroll 1
  for (int first = 0; first < tokens; first += step, stage.advance()) {
    const int bytes = uniform(live.between(first, min(first + step, tokens))) * kExpertOutputBytes;
    stage.wait_empty();
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(stage.full(), bytes);
      if (bytes > 0)
        ptx::cp_async_bulk(stage.address(), outputs_from(params, work, tile, live, first), bytes,
                           stage.full(), ptx::L2Policy::kEvictFirst);
    }
    ptx::cp_async_mbarrier_arrive(stage.full());
  }
}

// ---- The sums

// Lane 4w + q loaded two neighbouring quads of store_expert_outputs: sum[4e + 2 half + r] is column
// 128 half + 16w + 8r + 2q + e. One exchange gives each lane four consecutive columns of a half.
__device__ __forceinline__ int own_output_column() {
  const int lane = lane_index();
  return lane / 4 * 16 + lane % 2 * 8 + (lane & 2) * 2;
}

__device__ __forceinline__ float4 own_outputs(const float (&sum)[8], int half, bool odd_lane) {
  float four[4];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const float upper_row = sum[4 * e + 2 * half], lower_row = sum[4 * e + 2 * half + 1];
    const float received = __shfl_xor_sync(gpu::kWholeWarp, odd_lane ? upper_row : lower_row, 1);
    four[e] = odd_lane ? received : upper_row;
    four[2 + e] = odd_lane ? lower_row : received;
  }
  return {four[0], four[1], four[2], four[3]};
}

// A thread's eight columns of one token.
struct TokenSum {
  const uint4* outputs;  // in the stage
  const float* weights;
  int slots;
  uint2 added[2] = {};
  float sum[8] = {};

  __device__ __forceinline__ void add(uint4 eight, float weight) {
    const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = gpu::unpack_bf16(words[i / 2]);
      sum[i] = fmaf(i % 2 == 0 ? pair.x : pair.y, weight, sum[i]);
    }
  }
};

// Sums kTokens tokens, every eighth from `token` on, kSlots at a time. One token with few slots would leave
// the warp waiting for each step. The stage has the tokens from `first` to `end`.
template <int kTokens, int kSlots>
__device__ __forceinline__ void combine_tokens(const MoeParams& params, const Work& work, int column,
                                               const LivePairs& live, const uint4* outputs, int first,
                                               int token, int end) {
  const auto is_inside = [&](int i, int half) {
    return token + i * kConsumerWarps < end && column + half * kHalfN < params.down.n;
  };
  const auto address = [&](const View& view, int i, int half) {
    return static_cast<uint16_t*>(view.data) +
           (work.first_row + token + i * kConsumerWarps) * view.row_stride + column + half * kHalfN;
  };
  TokenSum sums[kTokens];
  int most = 0;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int own = min(token + i * kConsumerWarps, end);
    sums[i].outputs = outputs + live.between(first, own) * kOutputVectors;
    sums[i].weights = live.weights + live.before_token[own];
    sums[i].slots = live.between(own, min(own + 1, end));
    most = max(most, sums[i].slots);
  }
  if (params.add.present()) {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      if (is_inside(i / 2, i % 2))
        sums[i / 2].added[i % 2] = *reinterpret_cast<const uint2*>(address(params.add, i / 2, i % 2));
    }
  }

#pragma unroll 1
  for (int slot = 0; slot < most; slot += kSlots) {
    // Adding minus zero changes no bit.
    uint4 loaded[kTokens * kSlots] = {};
    float weights[kTokens * kSlots];
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) {
      const TokenSum& own = sums[i / kSlots];
      const int at = slot + i % kSlots;
      weights[i] = at < own.slots ? own.weights[at] : -0.0F;
      if (at < own.slots) loaded[i] = own.outputs[at * kOutputVectors];
    }
#pragma unroll
    for (int i = 0; i < kTokens * kSlots; ++i) sums[i / kSlots].add(loaded[i], weights[i]);
  }

  float4 fours[2 * kTokens];
#pragma unroll
  for (int i = 0; i < 2 * kTokens; ++i) fours[i] = own_outputs(sums[i / 2].sum, i % 2, lane_index() % 2 != 0);
  const auto store = [&](ng_format dtype) {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      ptx::st_global_8_if(is_inside(i / 2, i % 2), address(params.out, i / 2, i % 2),
                          gpu::finish_outputs(fours[i], params.routed_scale, sums[i / 2].added[i % 2], dtype),
                          ptx::L2Policy::kEvictFirst);
    }
  };
  params.out.dtype == NG_FLOAT16 ? store(NG_FLOAT16) : store(NG_BFLOAT16);
}

// Nobody reads these outputs again, so spare L2 from keeping them and memory from receiving them.
__device__ __forceinline__ void discard_outputs(const uint8_t* outputs, int rows) {
#pragma unroll 1
  for (int at = gpu::thread_index() * 128; at < rows * kExpertOutputBytes; at += kConsumerThreads * 128)
    ptx::discard_l2(outputs + at);
}

// Of the ticket's `tile`th N tile.
__device__ __forceinline__ void combine(const MoeParams& params, const Work& work, int tile,
                                        const LivePairs& live, int warp, Stage& stage) {
  const int tokens = uniform(work.rows), step = tokens_in_stage(params, work, live);
  const int column = (work.n_tile + tile) * kMaxTileN + own_output_column();
#pragma unroll 1
  for (int first = 0; first < tokens; first += step, stage.advance()) {
    const int end = min(first + step, tokens);
    const auto* outputs = reinterpret_cast<const uint4*>(stage.memory()) + lane_index();
    stage.wait_full();
    if (step <= kConsumerWarps) {
      combine_tokens<1, 8>(params, work, column, live, outputs, first, first + warp, end);
    } else {
#pragma unroll 1
      for (int token = first + warp; token < end; token += 4 * kConsumerWarps)
        combine_tokens<4, 1>(params, work, column, live, outputs, first, token, end);
    }
    stage.release();
    if (params.outputs_policy == ptx::L2Policy::kEvictLast)
      discard_outputs(outputs_from(params, work, tile, live, first), live.between(first, end));
  }
}

}  // namespace ng::sm90
