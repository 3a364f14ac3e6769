// The epilogue of a gated tile: activation, then quantisation in groups of 128 channels, or rounding to bf16.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/fragment_order.cuh"
#include "cuda/parts/gemm.hpp"
#include "cuda/sm90/mainloop/accumulators.cuh"
#include "cuda/sm90/pipeline/stages.cuh"

namespace ng::sm90 {

// The activations that a tile makes.
struct HiddenTile {
  const gpu::Epilogue& epilogue;
  int expert, first_row, rows, n_tile;

  __device__ __forceinline__ gpu::FixedScale fixed_scale() const {
    return gpu::FixedScale(epilogue.hidden_scale.of(expert));
  }
  __device__ __forceinline__ uint8_t* row_of(int token) const {
    return epilogue.hidden.data + int64_t{first_row + token} * epilogue.hidden.row_bytes + n_tile * kHalfN;
  }
  __device__ __forceinline__ float& scale_of(int token) const {
    return epilogue.hidden.scale(first_row + token, n_tile);
  }
  __device__ __forceinline__ int channels() const { return epilogue.channels - n_tile * kHalfN; }
};

// Whether store_hidden borrows the tile's last stage.
template <class Tile>
__device__ __forceinline__ constexpr bool hidden_needs_stage(const Tile& /*tile*/) {
  return !std::is_same_v<Tile, DirectTile<kMaxTileN>>;
}

// ---- Swap-AB tiles

// A token's 128 activations are spread over all the consumers, so they meet in shared memory, 32 tokens a
// round. The padding keeps both the writes and the reads free of bank conflicts.
inline constexpr int kRoundTokens = kConsumerThreads / gpu::kGroupLanes;
inline constexpr int kWarpPitch = gpu::kLaneValues + 4;
inline constexpr int kTokenPitch = kConsumerWarps * kWarpPitch + 4;
static_assert(kRoundTokens * kTokenPitch * 4 == kRoundBytes);

// The rounds share their code, which would otherwise come from L2 line by line. So each round's sums move to
// the registers of the first's.
template <int kTileM, int kFirst = kRoundTokens>
__device__ __forceinline__ void move_to_front(float (&accum)[kTileM], int first) {
  if constexpr (kFirst + kRoundTokens < kTileM) {
    if (first > kFirst) return move_to_front<kTileM, kFirst + kRoundTokens>(accum, first);
  }
#pragma unroll
  for (int i = 0; i < least(kTileM - kFirst, kRoundTokens) / 2; ++i) {
    accum[i] = accum[kFirst / 2 + i];
    accum[kTileM / 2 + i] = accum[kTileM / 2 + kFirst / 2 + i];
  }
  pin<kStepM / 2>(accum);  // keeps the cases from turning into selects
}

template <gpu::Formula kFormula, int kTileM>
__device__ __forceinline__ void activate_round(const float (&accum)[kTileM], int rows, const gpu::Gate& gate,
                                               float* to) {
#pragma unroll
  for (int i = 0; i < least(kTileM, kRoundTokens) / 2; ++i) {
    if (i == kStepM / 2 && rows <= kStepM) break;
    to[(i / 4 * 8 + i % 2) * kTokenPitch + i / 2 % 2 * 8] =
        gpu::gated<kFormula>(accum[i], accum[kTileM / 2 + i], gate);
  }
}

template <class Config>
__device__ __forceinline__ void quantize_round(const HiddenTile& out, int first, const float* buffer) {
  const int token = static_cast<int>(gpu::thread_index()) / gpu::kGroupLanes;
  const int part = static_cast<int>(gpu::thread_index()) % gpu::kGroupLanes;
  const int channel = part * gpu::kLaneValues;
  const bool live = first + token < out.rows;
  float values[gpu::kLaneValues] = {};
  if (live && channel < out.channels()) {
#pragma unroll
    for (int i = 0; i < gpu::kLaneValues; i += 4) {
      *reinterpret_cast<float4*>(values + i) =
          *reinterpret_cast<const float4*>(buffer + token * kTokenPitch + part * kWarpPitch + i);
    }
  }
  const gpu::QuantizedLane result = gpu::quantize_group(values, out.fixed_scale());
  gpu::store_k_tile(out.row_of(first + token), result.bytes, live, Config::kInFragmentOrder);
  if (live && part == 0) out.scale_of(first + token) = result.scale;
}

// A lane stores sixteen of a token's values, or zeros where its row is padded.
template <class Config>
__device__ __forceinline__ void store_round(const HiddenTile& out, int first, const float* buffer) {
  const int token = static_cast<int>(gpu::thread_index()) / gpu::kGroupLanes;
  const int part = static_cast<int>(gpu::thread_index()) % gpu::kGroupLanes;
  const int byte = 2 * (out.n_tile * kHalfN + part * gpu::kLaneValues);
  if (first + token >= out.rows || byte >= out.epilogue.hidden.row_bytes) return;
  const auto value = [&](int i) {
    const int channel =
        Config::kInFragmentOrder ? gpu::wide_fragment_source(part, i) : part * gpu::kLaneValues + i;
    return channel < out.channels() ? buffer[token * kTokenPitch + channel / 16 * kWarpPitch + channel % 16]
                                    : 0.0F;
  };
  const auto pair = [&](int i) { return gpu::pack_bf16(value(i), value(i + 1)); };
  const gpu::GroupRows& hidden = out.epilogue.hidden;
  auto* to = reinterpret_cast<uint4*>(hidden.data +
                                      int64_t{out.first_row + first + token} * hidden.row_bytes + byte);
  to[0] = {pair(0), pair(2), pair(4), pair(6)};
  to[1] = {pair(8), pair(10), pair(12), pair(14)};
}

// `stage` is the tile's last, borrowed for one buffer, or for two if it has room.
template <class Config, int kTileM, int kFirst>
__device__ __forceinline__ void store_hidden(const HiddenTile& out, SwapAbTile<kTileM, 2, kFirst>& tile,
                                             const Stage& stage) {
  const bool two_buffers = stage.layout.stage_bytes >= 2 * kRoundBytes;
  constexpr bool kWouldSpill = is_gemm(Config::kFamily) ||
                               (Config::kScalesInKTile > 1 && !Config::kWeightOnly && !Config::kFoldsScales);
#pragma unroll(kWouldSpill ? kTileM : 1)
  for (int first = 0; first < kTileM; first += kRoundTokens) {
    if (first > 0) {
      if (kFirst + first >= out.rows) break;
      move_to_front(tile.accum, first);
    }
    if (first == 0 || !two_buffers) sync_consumers();  // the other warps have finished with the memory too
    auto* buffer =
        reinterpret_cast<float*>(stage.memory() + (two_buffers ? first / kRoundTokens % 2 * kRoundBytes : 0));
    float* own = buffer + (tile.own_m() - kFirst) * kTokenPitch + gpu::thread_index() / 32 * kWarpPitch +
                 lane_index() / 4;
    gpu::with_formula(out.epilogue.gate, [&](auto formula) NG_INLINE {
      activate_round<formula()>(tile.accum, out.rows - kFirst - first, out.epilogue.gate, own);
    });
    sync_consumers();
    if constexpr (Config::kWeightOnly) {
      store_round<Config>(out, kFirst + first, buffer);
    } else {
      quantize_round<Config>(out, kFirst + first, buffer);
    }
  }
  ptx::fence_proxy_async();  // TMA refills the stage next
}

// ---- Direct tiles

// The four lanes of a quad hold all of a token's 128 activations.
template <class Config>
__device__ __forceinline__ void store_hidden(const HiddenTile& out, DirectTile<kMaxTileN>& tile,
                                             const Stage& /*released*/) {
  constexpr int kValues = kHalfN / 2;
  float* values = tile.accum;
  gpu::with_formula(out.epilogue.gate, [&](auto formula) NG_INLINE {
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      values[i] = gpu::gated<formula()>(values[i], tile.accum[kValues + i], out.epilogue.gate);
  });

  if (const int channels = uniform(out.channels()); channels < kHalfN) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = i / 8 * 16 < channels ? values[i] : 0.0F;
  }

  const int t = lane_index() % 4;
  float scale[2], inverse[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float amax[2] = {};
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i)
      amax[i % 2] = gpu::max_nan(amax[i % 2], fabsf(values[i / 2 * 4 + 2 * r + i % 2]));
    scale[r] = gpu::max_over_lanes(gpu::max_nan(amax[0], amax[1]), 4);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    scale[r] = out.fixed_scale().or_from(scale[r]);
    inverse[r] = gpu::inverse_of(scale[r]);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = tile.own_m() + 8 * r;
    const bool live = token < out.rows;
    auto* to = reinterpret_cast<uint2*>(out.row_of(token)) + t;
    if (live && t == 0) out.scale_of(token) = scale[r];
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
