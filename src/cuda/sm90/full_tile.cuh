// A tile of 65 to 128 tokens, with tokens as wgmma's M operand. A thread then needs two token scales for each
// block of K instead of 32, which spares shared memory, and its warpgroup needs nothing from the other one.
#pragma once

#include "cuda/parts/activation.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/product.cuh"
#include "cuda/sm90/shared.cuh"

namespace ng::sm90 {

// With g = lane / 4 and t = lane % 4, sums[half][4j + 2r + e] is token 16 warp + g + 8r and weight row 8j +
// 2t + e.
struct FullTile {
  static constexpr int kSums = kScaleBlock / 2;
  float sums[2][kSums] = {};

  __device__ __forceinline__ static int first_token() {
    return static_cast<int>(gpu::thread_index() / 32 * 16) + lane_index() / 4;
  }
};

__device__ __forceinline__ void multiply(const MoeParams& params, FullTile& tile, int k_blocks, int warp,
                                         Cursor& stage) {
  auto& ring = control().stage_ring;
  const int position = scale_position(FullTile::first_token());
  const uint32_t own_tokens = (kWeightBytes + warp / 4 * 64 * kScaleBlock) / 16;
#pragma unroll 1
  for (; k_blocks > 0; --k_blocks) {
    const uint8_t* memory = stage_at(params, stage.slot);
    const uint32_t address = ptx::shared_address(memory) / 16;
    ring.wait_full(stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float block_sums[FullTile::kSums];
      start_product(block_sums, address + own_tokens, address + half * kWeightBytes / 2 / 16);
      const float* scales =
          reinterpret_cast<const float*>(memory + scale_row_offset(params, half)) + position;
      const float scale[] = {scales[0], scales[scale_position(8)]};
      ptx::wgmma_wait_group<0>(block_sums);
      if (half == 1) ring.release(stage);
#pragma unroll
      for (int i = 0; i < FullTile::kSums; ++i)
        tile.sums[half][i] = fmaf(block_sums[i], scale[i / 2 % 2], tile.sums[half][i]);
      pin(tile.sums[half]);
    }
    stage.advance(params.stages);
  }
}

// The four lanes of a quad hold all of a token's 128 activations.
__device__ __forceinline__ void store_hidden(const MoeParams& params, const Work& work, FullTile& tile) {
  float(&values)[FullTile::kSums] = tile.sums[0];
  gpu::with_activation(params.activation, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < FullTile::kSums; ++i)
      values[i] = gpu::gated<activation()>(values[i], tile.sums[1][i], params.limit);
  });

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
    const int token = FullTile::first_token() + 8 * r;
    const int row = work.first_row + token;
    const bool live = token < work.rows;
    auto* to =
        reinterpret_cast<uint2*>(hidden.data + (row * hidden.row_bytes + work.column * kScaleBlock)) + t;
    if (live && t == 0) hidden.scales[row * hidden.row_scales + work.column] = scale[r];
#pragma unroll
    for (int sector = 0; sector < 4; ++sector) {
      // Transposes the quad's 4 x 4 pairs of bytes, which leaves lane t with channels 8t to 8t + 7 of the
      // sector.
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

// In the same order as a narrow tile's.
__device__ __forceinline__ void store_partials(const MoeParams& params, const Job& job,
                                               const FullTile& tile) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = FullTile::first_token() + 8 * r;
    const bool live = token < job.work.rows;
    uint8_t* to = partials_at(params, job.work.place, live ? job.pairs[token] : 0) + lane_index() % 4 * 16;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const auto pack = [&](int half, int e) {
        return gpu::pack_bf16(tile.sums[half][8 * step + 2 * r + e],
                              tile.sums[half][8 * step + 4 + 2 * r + e]);
      };
      const uint4 eight{pack(0, 0), pack(1, 0), pack(0, 1), pack(1, 1)};
      if (live)
        ptx::st_global_16(to + 64 * step, eight,
                          params.flags & 8 ? ptx::L2Policy::kEvictLast : ptx::L2Policy::kNormal);
    }
  }
}

__device__ __forceinline__ void run_full_tile(const MoeParams& params, const Job& job, WorkKind kind,
                                              int warp, Cursor& stage, int n) {
#ifdef NG_TRACING
  control().stage_ring.wait_full(stage);
  NG_TRACE(params, threadIdx.x == 0, 10, n);
  NG_TRACE(params, threadIdx.x == 0, 13, n);
#endif
  FullTile tile;
  multiply(params, tile, gpu::uniform(job.work.stages), warp, stage);
  NG_TRACE(params, threadIdx.x == 0, 6, n);
  kind == WorkKind::kUp ? store_hidden(params, job.work, tile) : store_partials(params, job, tile);
}

}  // namespace ng::sm90
