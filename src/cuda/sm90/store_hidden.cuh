// The epilogue of an up tile: activation, then quantisation in groups of 128 channels.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/sm90/full_tile.cuh"

namespace ng::sm90 {

// ---- Narrow tiles

// A token's 128 activations are spread over all the math warps, so they meet in shared memory, 32 tokens a
// round, in two buffers. The padding keeps both the writes and the reads free of bank conflicts.
inline constexpr int kRoundTokens = kMathThreads / gpu::kGroupLanes;
inline constexpr int kWarpPitch = gpu::kLaneValues + 4;
inline constexpr int kTokenPitch = kMathWarps * kWarpPitch + 4;
static_assert(3 * kRowStep * kTokenPitch * 4 <= stage_bytes(kRowStep) &&
              2 * kRoundTokens * kTokenPitch * 4 <= stage_bytes(2 * kRoundTokens));

template <ng_activation kActivation, int kWidth, int kFirst>
__device__ __forceinline__ void activate_round(const NarrowTile<kWidth, kFirst>& tile, int first, int rows,
                                               float limit, float* to) {
#pragma unroll
  for (int step = 0; step < kRoundTokens; step += kRowStep) {
    if (first + step >= kWidth || (step > 0 && kFirst + first + step >= rows)) break;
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
template <int kWidth, int kFirst>
__device__ __forceinline__ void store_hidden(const MoeParams& params, const Work& work, int rows,
                                             const NarrowTile<kWidth, kFirst>& tile, uint8_t* stage) {
  sync_math_threads();  // the other warpgroup has finished with the stage too
#pragma unroll
  for (int first = 0; first < kWidth; first += kRoundTokens) {
    if (kFirst + first >= rows) break;
    float* buffer = reinterpret_cast<float*>(stage) + first / kRoundTokens % 2 * kRoundTokens * kTokenPitch;
    float* own = buffer + (tile.own_token() - kFirst) * kTokenPitch + gpu::thread_index() / 32 * kWarpPitch +
                 lane_index() / 4;
    gpu::with_activation(params.activation, [&](auto activation) {
      activate_round<activation()>(tile, first, rows, params.limit, own);
    });
    sync_math_threads();
    quantize_round(params, work, kFirst + first, buffer);
  }
  ptx::fence_proxy_async();  // TMA refills the stage next
}

// ---- Full tiles

// The four lanes of a quad hold all of a token's 128 activations.
__device__ __forceinline__ void store_hidden(const MoeParams& params, const Work& work, FullTile& tile,
                                             bool ragged) {
  float(&values)[FullTile::kSums] = tile.sums[0];
  gpu::with_activation(params.activation, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < FullTile::kSums; ++i)
      values[i] = gpu::gated<activation()>(values[i], tile.sums[1][i], params.limit);
  });

  if (ragged) {
    const int channels = params.intermediate_size - work.column * kScaleBlock;
#pragma unroll
    for (int i = 0; i < FullTile::kSums; ++i) values[i] = i / 8 * 16 < channels ? values[i] : 0.0F;
  }

  const int t = lane_index() % 4;
  float scale[2], inverse[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float amax[2] = {};
#pragma unroll
    for (int i = 0; i < FullTile::kSums / 2; ++i)
      amax[i % 2] = gpu::max_nan(amax[i % 2], fabsf(values[i / 2 * 4 + 2 * r + i % 2]));
    scale[r] = gpu::max_over_lanes<4>(gpu::max_nan(amax[0], amax[1]));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    scale[r] = params.hidden_scale != nullptr ? *params.hidden_scale : gpu::scale_for(scale[r]);
    inverse[r] = gpu::inverse_of(scale[r]);
  }

  const gpu::GroupRows& hidden = params.hidden;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = FullTile::own_token() + 8 * r;
    const int row = work.first_row + token;
    const bool live = token < work.rows;
    auto* to =
        reinterpret_cast<uint2*>(hidden.data + (row * hidden.row_bytes + work.column * kScaleBlock)) + t;
    if (live && t == 0) hidden.scales[row * hidden.row_scales + work.column] = scale[r];
#pragma unroll
    for (int sector = 0; sector < 4; ++sector) {
      // Transposes the quad's 4 x 4 pairs of bytes, leaving lane t the sector's channels 8t to 8t + 7.
      uint32_t word[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float* pair = values + 16 * sector + 8 * i + 2 * r;
        const float four[] = {pair[0], pair[1], pair[4], pair[5]};
        word[i] = gpu::pack_e4m3(four, inverse[r]);
        word[i] =
            __byte_perm(word[i], __shfl_xor_sync(gpu::kWholeWarp, word[i], 1), t % 2 == 0 ? 0x5410 : 0x3276);
      }
      const uint32_t received = __shfl_xor_sync(gpu::kWholeWarp, t < 2 ? word[1] : word[0], 2);
      if (live) to[4 * sector] = t < 2 ? uint2{word[0], received} : uint2{received, word[1]};
    }
  }
}

}  // namespace ng::sm90
