// From a down tile to the layer's output: expert outputs go through a ring in global memory, and the combine
// sums them over top-k, in slot order and FP32.
#pragma once

#include "cuda/moe/params.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

using gpu::MoeParams;

__device__ __forceinline__ uint8_t* expert_outputs_at(const MoeParams& params, int place, int pair) {
  return params.expert_outputs +
         (place * params.schedule.tokens * params.top_k.value + pair) * kExpertOutputBytes;
}

// ---- The epilogue of a down tile. Each pair's 256 outputs go to the ring as bf16, in the order in which a
// swap-AB tile's threads hold them. That needs no transposition here, and the combine undoes it after
// summing. Position 32w + 4g + 2 half + r holds column 128 half + 16w + 8r + g.

template <int kTileM, int kFirst>
__device__ __forceinline__ void store_expert_outputs(const MoeParams& params, int place, const int* pairs,
                                                     int rows, const SwapAbTile<kTileM, 2, kFirst>& tile) {
  uint8_t* to = expert_outputs_at(params, place, 0) + gpu::thread_index() / 4 * 8;
  asm("" : "+l"(to));  // whole, so that one multiply-add makes each address
  const int* own_pairs = pairs + tile.own_m();
  const int own_rows = rows - tile.own_m();
#pragma unroll
  for (int step = 0; step < kTileM; step += kStepM) {
    if (kFirst + step >= rows) break;
    const int2 low = *reinterpret_cast<const int2*>(own_pairs + step);
    const int2 high = *reinterpret_cast<const int2*>(own_pairs + step + 8);
    const int pair[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int i = step / 2 + own / 2 * 4 + own % 2;
      const uint2 four{gpu::pack_bf16(tile.accum[i], tile.accum[i + 2]),
                       gpu::pack_bf16(tile.accum[tile.kHalfSize + i], tile.accum[tile.kHalfSize + i + 2])};
      ptx::st_global_8_if(step + own / 2 * 8 + own % 2 < own_rows,
                          to + uint64_t{static_cast<uint32_t>(pair[own])} * kExpertOutputBytes, four,
                          params.outputs_policy);
    }
  }
}

__device__ __forceinline__ void store_expert_outputs(const MoeParams& params, int place, const int* pairs,
                                                     int rows, const DirectTile<kMaxTileN>& tile) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = tile.own_m() + 8 * r;
    const bool live = token < rows;
    uint8_t* to = expert_outputs_at(params, place, live ? pairs[token] : 0) + lane_index() % 4 * 16;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const auto pack = [&](int half, int e) {
        return gpu::pack_bf16(tile.accum[64 * half + 8 * step + 2 * r + e],
                              tile.accum[64 * half + 8 * step + 4 + 2 * r + e]);
      };
      const uint4 eight{pack(0, 0), pack(1, 0), pack(0, 1), pack(1, 1)};
      if (live) ptx::st_global_16(to + 64 * step, eight, params.outputs_policy);
    }
  }
}

// ---- The combine. A warp sums one token's 256 columns at a time.

// A combine's stage holds the expert outputs of some consecutive tokens. Those of dead pairs are not read.
__device__ __forceinline__ void load_expert_outputs(const MoeParams& params, const Work& work,
                                                    const uint32_t* router_weights, ProducerStage& stage) {
  ptx::fence_proxy_async_global();
  const int stage_pairs = params.schedule.stage_tokens.value * params.top_k.value;
  const int pairs = uniform(work.rows) * params.top_k.value;
  for (int first = 0; first < pairs; first += stage_pairs) {
    const int count = min(stage_pairs, pairs - first);
    const auto live_from = [&](int base) {
      const int pair = base + lane_index();
      return __ballot_sync(gpu::kWholeWarp, pair < count && router_weights[first + pair] != gpu::kNoExpert);
    };
    uint64_t live = live_from(0) | static_cast<uint64_t>(live_from(32)) << 32;
    const uint8_t* from = expert_outputs_at(params, work.place, work.first_row * params.top_k.value + first);
    const uint32_t to = stage.address();
    stage.wait_empty();
    if (ptx::elect_sync()) {
      ptx::mbarrier_arrive_expect_tx(stage.full(), __popcll(live) * kExpertOutputBytes);
      while (live != 0) {  // one copy for each run of live pairs
        const uint64_t rest = live & (live + (live & -live));
        const int offset = (__ffsll(static_cast<int64_t>(live)) - 1) * kExpertOutputBytes;
        ptx::cp_async_bulk(to + offset, from + offset, __popcll(live ^ rest) * kExpertOutputBytes,
                           stage.full(), ptx::L2Policy::kEvictFirst);
        live = rest;
      }
    }
    __syncwarp();
    ptx::mbarrier_arrive(stage.full());
    stage.advance();
  }
}

// Adds kSlots of a token's expert outputs. Both pointers are to shared memory.
template <int kSlots>
__device__ __forceinline__ void add_slots(float (&sum)[8], const uint4* expert_outputs,
                                          const uint32_t* weights) {
  uint4 loaded[kSlots];
  uint32_t weight[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    weight[slot] = weights[slot];
    loaded[slot] = expert_outputs[slot * kExpertOutputBytes / 16];
  }
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const uint32_t words[] = {loaded[slot].x, loaded[slot].y, loaded[slot].z, loaded[slot].w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = gpu::unpack_bf16(words[i / 2]);
      // A predicate, where the compiler would make a branch or a select.
      asm("{\n.reg .pred live;\nsetp.ne.u32 live, %3, %4;\n@live fma.rn.f32 %0, %1, %2, %0;\n}"
          : "+f"(sum[i])
          : "f"(i % 2 == 0 ? pair.x : pair.y), "f"(__uint_as_float(weight[slot])), "r"(weight[slot]),
            "n"(gpu::kNoExpert));
    }
  }
}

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

template <ng_format kDtype>
__device__ __forceinline__ void combine(const MoeParams& params, const Work& work,
                                        const uint32_t* router_weights, int warp, Stage& stage) {
  const int tokens = uniform(work.rows);
  const int top_k = params.top_k.value;
  const int lane = lane_index();
  const int column = work.n_tile * kMaxTileN + own_output_column();
  const bool inside[] = {column < params.down.n, column + kHalfN < params.down.n};
  const bool has_add = params.add.present();
  auto* out = static_cast<uint16_t*>(params.out.data) + params.out.offset(0, work.first_row, column);
  const auto* add =
      static_cast<const uint16_t*>(params.add.data) + params.add.offset(0, work.first_row, column);
  const uint8_t* lines = expert_outputs_at(params, work.place, work.first_row * top_k);

  for (int first = 0; first < tokens; first += params.schedule.stage_tokens.value) {
    const int end = min(first + params.schedule.stage_tokens.value, tokens);
    const auto* expert_outputs = reinterpret_cast<const uint4*>(stage.memory()) + lane;
    stage.wait_full();

#pragma unroll 1
    for (int token = first + warp; token < end; token += kConsumerWarps) {
      uint2 added[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (has_add && inside[half])
          added[half] = *reinterpret_cast<const uint2*>(add + token * params.add.row_stride + half * kHalfN);
      }
      float sum[8] = {};
      const uint4* own = expert_outputs + (token - first) * top_k * (kExpertOutputBytes / 16);
      const uint32_t* weights = router_weights + token * top_k;
      int slot = 0;
#pragma unroll 1
      for (; slot + 8 <= top_k; slot += 8)
        add_slots<8>(sum, own + slot * (kExpertOutputBytes / 16), weights + slot);
#pragma unroll 1
      for (; slot < top_k; ++slot) add_slots<1>(sum, own + slot * (kExpertOutputBytes / 16), weights + slot);

      uint2 result[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        result[half] = gpu::finish_outputs(own_outputs(sum, half, lane % 2 != 0), params.routed_scale,
                                           added[half], kDtype);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (inside[half])
          ptx::st_global_8(out + token * params.out.row_stride + half * kHalfN, result[half],
                           ptx::L2Policy::kEvictFirst);
      }
    }
    stage.release();
    // Nobody reads these lines again, so spare L2 from keeping them and memory from receiving them.
    const int line = first * top_k * (kExpertOutputBytes / 128) + warp * 32 + lane;
    if (params.outputs_in_l2 && line < end * top_k * (kExpertOutputBytes / 128))
      ptx::discard_l2(lines + line * 128);
    stage.advance();
  }
}

}  // namespace ng::sm90
