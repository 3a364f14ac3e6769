// What the math warps do with a finished tile.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/counters.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/sm90/mainloop.cuh"

namespace ng::sm90 {

// The token of sums[..][4j + e], less 8j + e.
__device__ __forceinline__ int first_own_token() { return 2 * (lane_index() % 4); }

// This thread's place among the 64 that share a token. It holds four of the token's sums.
__device__ __forceinline__ int own_quad() { return static_cast<int>(gpu::thread_index() / 4); }

// ---- Up tiles: activation, then quantisation

// A token's 128 activations are spread over all the math warps, so they meet in shared memory, 32 tokens a
// round, in two buffers. The padding keeps both the writes and the reads free of bank conflicts.
inline constexpr int kRoundTokens = kMathThreads / gpu::kGroupLanes;
inline constexpr int kWarpPitch = gpu::kLaneValues + 4;
inline constexpr int kTokenPitch = kMathWarps * kWarpPitch + 4;
static_assert(3 * kRowStep * kTokenPitch * 4 <= stage_bytes(kRowStep) &&
              2 * kRoundTokens * kTokenPitch * 4 <= stage_bytes(2 * kRoundTokens));

template <ng_activation kActivation, int kWidth>
__device__ __forceinline__ void activate_round(const Tile<kWidth>& tile, int first, int rows, float limit,
                                               float* to) {
#pragma unroll
  for (int step = 0; step < kRoundTokens; step += kRowStep) {
    if (first + step >= kWidth || (step > 0 && first + step >= rows)) break;
#pragma unroll
    for (int i = 0; i < kRowStep / 2; ++i) {
      const int sum = (first + step) / 2 + i;
      to[(step + i / 4 * 8 + i % 2) * kTokenPitch + i / 2 % 2 * 8] =
          gpu::gated<kActivation>(tile.sums[0][sum], tile.sums[1][sum], limit);
    }
  }
}

__device__ __forceinline__ void quantize_round(const MoeParams& params, const Work& work, int first,
                                               const float* buffer) {
  const int token = static_cast<int>(gpu::thread_index()) / gpu::kGroupLanes;
  const int part = static_cast<int>(gpu::thread_index()) % gpu::kGroupLanes;
  const int channel = work.column * kScaleBlock + part * gpu::kLaneValues;
  const bool live = first + token < work.rows;
  float values[gpu::kLaneValues] = {};
  if (live && channel < params.intermediate_size) {
#pragma unroll
    for (int i = 0; i < gpu::kLaneValues; i += 4) {
      *reinterpret_cast<float4*>(values + i) =
          *reinterpret_cast<const float4*>(buffer + token * kTokenPitch + part * kWarpPitch + i);
    }
  }
  const gpu::QuantizedLane result = gpu::quantize_group(values, params.hidden_scale);
  if (!live) return;
  const gpu::GroupRows& hidden = params.hidden;
  const int row = work.first_row + first + token;
  *reinterpret_cast<uint4*>(hidden.data + (row * hidden.row_bytes + channel)) = result.bytes;
  if (part == 0) hidden.scales[row * hidden.row_scales + work.column] = result.scale;
}

// `stage` is the tile's last, borrowed for the buffers.
template <int kWidth>
__device__ __forceinline__ void store_hidden(const MoeParams& params, const Work& work, int rows,
                                             const Tile<kWidth>& tile, uint8_t* stage) {
  sync_math_threads();  // the other warpgroup has finished with the stage too
#pragma unroll
  for (int first = 0; first < kWidth; first += kRoundTokens) {
    if (first >= rows) break;
    float* buffer = reinterpret_cast<float*>(stage) + first / kRoundTokens % 2 * kRoundTokens * kTokenPitch;
    float* own =
        buffer + first_own_token() * kTokenPitch + gpu::thread_index() / 32 * kWarpPitch + lane_index() / 4;
    gpu::with_activation(params.activation, [&](auto activation) {
      activate_round<activation()>(tile, first, rows, params.limit, own);
    });
    sync_math_threads();
    quantize_round(params, work, first, buffer);
  }
  ptx::fence_proxy_async();  // TMA refills the stage next
}

// ---- Down tiles

// Sums go out in the order in which the threads hold them, with no transposition; the combine undoes it.
template <int kWidth>
__device__ __forceinline__ void store_partials(const MoeParams& params, const Job& job, int rows,
                                               const Tile<kWidth>& tile) {
  uint8_t* to = partials_at(params, job.work.place, 0) + own_quad() * 8;
  const int* own_pairs = job.pairs + first_own_token();
  const int own_rows = rows - first_own_token();
#pragma unroll
  for (int step = 0; step < kWidth; step += kRowStep) {
    if (step >= rows) break;
    const int2 low = *reinterpret_cast<const int2*>(own_pairs + step);
    const int2 high = *reinterpret_cast<const int2*>(own_pairs + step + 8);
    const int pair[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      const int i = step / 2 + own / 2 * 4 + own % 2;
      const uint2 four{gpu::pack_bf16(tile.sums[0][i], tile.sums[0][i + 2]),
                       gpu::pack_bf16(tile.sums[1][i], tile.sums[1][i + 2])};
      if (step + own / 2 * 8 + own % 2 < own_rows) {
        ptx::st_global_8(to + static_cast<uint64_t>(static_cast<uint32_t>(pair[own])) * kPartialBytes, four,
                         params.flags & 8 ? ptx::L2Policy::kEvictLast : ptx::L2Policy::kNormal);
      }
    }
  }
}

}  // namespace ng::sm90
