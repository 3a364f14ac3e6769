// One kernel for each weight format serves every product. Its blocks never wait for each other.
#pragma once

#include "cuda/portable/epilogue.cuh"
#include "cuda/portable/loader.cuh"
#include "cuda/portable/multiply.cuh"

namespace ng::portable {

// The instruction takes a constant.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies(int pending) {
  if constexpr (kPending < kMaxStages - 2) {
    if (pending > kPending) return wait_for_copies<kPending + 1>(pending);
  }
  ptx::cp_async_wait_group<kPending>();
}

template <class Weights>
__global__ void __launch_bounds__(kThreads, 1) product_kernel(const __grid_constant__ Params params) {
  const Layout& layout = params.layout;
  const auto stage_at = [&](int slot) { return shared_memory + kScratchBytes + slot * layout.stage_bytes; };
  const auto header_at = [&](int slot) -> const Tile& {
    return *reinterpret_cast<const Tile*>(stage_at(slot));
  };
  const auto after = [&](int slot) { return slot + 1 == layout.stages ? 0 : slot + 1; };
  const Weights reader;

  Loader<Weights> loader(params);
  int spent = 0;  // the stage that was multiplied last
#pragma unroll 1
  for (; spent != layout.stages - 1; ++spent) loader.fill(stage_at(spent));

  const auto next_stage_arrives = [&] {
    wait_for_copies(layout.stages - 2);
    __syncthreads();
  };
  next_stage_arrives();
#pragma unroll 1
  while (const int rows = header_at(after(spent)).rows) {
    with_width(rows, [&]<int kWidth>(Width<kWidth>) {
      sum_and_store<kWidth>(params, params.parts != nullptr, [&](Sums<kWidth>& sums) {
        Tile tile;
#pragma unroll 1
        do {
          loader.fill(stage_at(spent));
          spent = after(spent);
          if (kWidth > kRowStep || warp_token() < rows) multiply(sums, reader, stage_at(spent), rows);
          tile = header_at(spent);
          next_stage_arrives();
        } while (tile.ends == 0);
        return tile;
      });
    });
  }
}

}  // namespace ng::portable
