// The weighted sum over top-k, in slot order and FP32. A warp sums one token's 256 columns at a time.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/moe/shared.cuh"

namespace ng::sm90 {

// Adds kSlots of a token's expert outputs. Both pointers are to shared memory.
template <int kSlots>
__device__ __forceinline__ void add_slots(float (&sum)[8], const uint4* partials, const uint32_t* weights) {
  uint4 loaded[kSlots];
  uint32_t weight[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    weight[slot] = weights[slot];
    loaded[slot] = partials[slot * kPartialBytes / 16];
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

// Lane 4w + q loaded two neighbouring quads of store_partials: sum[4e + 2 half + r] is column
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

template <ng_format kFormat>
__device__ __forceinline__ void combine(const MoeParams& params, const Job& job, int warp, Stage& stage) {
  const int tokens = gpu::uniform(job.work.rows);
  const int top_k = params.top_k.count;
  const int lane = lane_index();
  const int column = job.work.column * kTileColumns + own_output_column();
  const bool inside[] = {column < params.hidden_size, column + kScaleBlock < params.hidden_size};
  const bool has_add = params.add.present();
  auto* out = static_cast<uint16_t*>(params.out.data) + params.out.offset(0, job.work.first_row, column);
  const auto* add =
      static_cast<const uint16_t*>(params.add.data) + params.add.offset(0, job.work.first_row, column);
  const uint8_t* lines = partials_at(params, job.work.place, job.work.first_row * top_k);

  for (int first = 0; first < tokens; first += params.schedule.stage_tokens) {
    const int end = min(first + params.schedule.stage_tokens, tokens);
    const auto* partials = reinterpret_cast<const uint4*>(stage.memory()) + lane;
    stage.wait_full();

#pragma unroll 1
    for (int token = first + warp; token < end; token += kMathWarps) {
      uint2 added[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (has_add && inside[half])
          added[half] =
              *reinterpret_cast<const uint2*>(add + token * params.add.row_stride + half * kScaleBlock);
      }
      float sum[8] = {};
      const uint4* own = partials + (token - first) * top_k * (kPartialBytes / 16);
      const uint32_t* weights = job.router_weights + token * top_k;
      int slot = 0;
#pragma unroll 1
      for (; slot + 8 <= top_k; slot += 8)
        add_slots<8>(sum, own + slot * (kPartialBytes / 16), weights + slot);
#pragma unroll 1
      for (; slot < top_k; ++slot) add_slots<1>(sum, own + slot * (kPartialBytes / 16), weights + slot);

      uint2 result[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        result[half] = gpu::finish_outputs(own_outputs(sum, half, lane % 2 != 0), params.routed_scale,
                                           added[half], kFormat);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (inside[half])
          ptx::st_global_8(out + token * params.out.row_stride + half * kScaleBlock, result[half],
                           ptx::L2Policy::kEvictFirst);
      }
    }
    stage.release();
    // Nobody reads these lines again, so spare L2 from keeping them and memory from receiving them.
    const int line = first * top_k * (kPartialBytes / 128) + warp * 32 + lane;
    if (params.partials_in_l2 && line < end * top_k * (kPartialBytes / 128))
      ptx::discard_l2(lines + line * 128);
    stage.advance();
  }
}

}  // namespace ng::sm90
