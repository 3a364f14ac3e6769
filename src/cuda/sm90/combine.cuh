// The weighted sum over top-k, in slot order and FP32. A unit is one token's 256 columns, and belongs to one warp.
#pragma once

#include "cuda/parts/counters.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

inline constexpr int kSlotsInFlight = 32 / kMaxUnitsPerWarp;

// Lane 4w + q loaded the sums of two neighbouring quads of store_partials: sum[4e + 2 half + r] is
// column 128 half + 16w + 8r + 2q + e. One exchange gives each lane four consecutive columns of each half.
__device__ __forceinline__ void store_output(const MoeParams& params, int token, int first_column,
                                             const float (&sum)[8]) {
  const int lane = lane_index();
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float four[4];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float upper_row = sum[4 * e + 2 * half], lower_row = sum[4 * e + 2 * half + 1];
      const float received = __shfl_xor_sync(gpu::kWholeWarp, odd ? upper_row : lower_row, 1);
      four[e] = __fmul_rn(odd ? received : upper_row, params.routed_scale);
      four[2 + e] = __fmul_rn(odd ? lower_row : received, params.routed_scale);
    }
    const int column = first_column + half * kScaleBlock + lane / 4 * 16 + lane % 2 * 8 + (lane & 2) * 2;
    if (column >= params.hidden_size) continue;
    const ng_format format = params.out.format;
    if (params.add.present()) {
      const uint2 added =
          *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(params.add.data) + token * params.add.row_stride + column);
      const float2 low = gpu::unpack_pair(added.x, format), high = gpu::unpack_pair(added.y, format);
      four[0] += low.x;
      four[1] += low.y;
      four[2] += high.x;
      four[3] += high.y;
    }
    ptx::st_global_8(static_cast<uint16_t*>(params.out.data) + token * params.out.row_stride + column,
                     {gpu::pack_pair(four[0], four[1], format), gpu::pack_pair(four[2], four[3], format)},
                     params.flags & 16 ? ptx::L2Policy::kEvictFirst : ptx::L2Policy::kNormal);
  }
}

__device__ __forceinline__ void combine(const MoeParams& params, const Work& work, int warp) {
  const int units = gpu::uniform(work.rows);
  // Lane 8u + s looks after slot s of the warp's unit u.
  const int lane = lane_index();
  const int own_unit = lane / kSlotsInFlight * kMathWarps + warp;
  const unsigned in_slab = work.first_row + own_unit;
  const int own_column = static_cast<int>(in_slab / params.schedule.tokens);
  const int own_token = static_cast<int>(in_slab) - own_column * params.schedule.tokens;
  const int own_partials = (work.place * params.schedule.tokens + static_cast<int>(in_slab)) * params.top_k;
  const auto load_weight = [&](int first_slot) {
    const int slot = first_slot + lane % kSlotsInFlight;
    const bool exists = own_unit < units && slot < params.top_k;
    return exists ? params.pair_weights[own_token * params.top_k + slot] : gpu::kNoExpert;
  };

  uint32_t weight = load_weight(0);
  if (warp == 0) gpu::wait_for(params.counters, work.input);
  sync_math_threads();

  float sums[kMaxUnitsPerWarp][8] = {};
  for (int first_slot = 0; first_slot < params.top_k; first_slot += kSlotsInFlight) {
    const unsigned live = __ballot_sync(gpu::kWholeWarp, weight != gpu::kNoExpert);
    uint4 partials[kMaxUnitsPerWarp][kSlotsInFlight];
    const uint8_t* from[kMaxUnitsPerWarp];
#pragma unroll
    for (int unit = 0; unit < kMaxUnitsPerWarp; ++unit) {
      const uint32_t first = __shfl_sync(gpu::kWholeWarp, own_partials, unit * kSlotsInFlight) + first_slot;
      from[unit] = params.partials + static_cast<uint64_t>(first) * kPartialBytes;
#pragma unroll
      for (int slot = 0; slot < kSlotsInFlight; ++slot) {
        partials[unit][slot] = {};
        if (live >> (unit * kSlotsInFlight + slot) & 1) {
          partials[unit][slot] =
              ptx::ld_global_16(from[unit] + slot * kPartialBytes + lane * 16, ptx::L2Policy::kEvictFirst);
        }
      }
    }
    const float factor = weight == gpu::kNoExpert ? 0.0F : __uint_as_float(weight);
    weight = load_weight(first_slot + kSlotsInFlight);
#pragma unroll
    for (int unit = 0; unit < kMaxUnitsPerWarp; ++unit) {
      if ((live >> (unit * kSlotsInFlight)) == 0) break;
#pragma unroll
      for (int slot = 0; slot < kSlotsInFlight; ++slot) {
        const float slot_factor = __shfl_sync(gpu::kWholeWarp, factor, unit * kSlotsInFlight + slot);
        const uint4& loaded = partials[unit][slot];
        const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const float2 pair = gpu::unpack_bf16(words[word]);
          sums[unit][2 * word] = fmaf(pair.x, slot_factor, sums[unit][2 * word]);
          sums[unit][2 * word + 1] = fmaf(pair.y, slot_factor, sums[unit][2 * word + 1]);
        }
      }
      // Nobody reads these lines again, so spare L2 from keeping them and memory from receiving them.
      __syncwarp();
      if ((params.flags & 1) && (live >> (unit * kSlotsInFlight + lane / 4) & 1)) ptx::discard_l2(from[unit] + lane * 128);
    }
  }

#pragma unroll
  for (int unit = 0; unit < kMaxUnitsPerWarp; ++unit) {
    if (unit * kMathWarps + warp >= units) break;
    const int token = __shfl_sync(gpu::kWholeWarp, own_token, unit * kSlotsInFlight);
    const int column = work.column + __shfl_sync(gpu::kWholeWarp, own_column, unit * kSlotsInFlight);
    store_output(params, token, column * kTileColumns, sums[unit]);
  }
}

}  // namespace ng::sm90
