// One kernel for each weight format serves every product. Eight warps multiply and four load. Blocks never
// wait for each other.
#pragma once

#include "cuda/portable/epilogue.cuh"
#include "cuda/portable/loader.cuh"
#include "cuda/portable/multiply.cuh"

namespace ng::portable {

template <class Weights>
__device__ __forceinline__ void compute_tiles(const Params& params) {
  const Weights reader;
  Stage stage(params.layout);
#pragma unroll 1
  while (true) {
    stage.wait_full();
    const int rows = stage.tile().rows;
    if (rows == 0) return;
    with_width(rows, [&]<int kWidth>(Width<kWidth>) {
      sum_and_store<kWidth>(params, params.parts != nullptr, [&](Sums<kWidth>& sums) {
#pragma unroll 1
        while (true) {
          stage.wait_full();
          const bool ends = stage.tile().ends != 0;
          if (kWidth > kRowStep || warp_token() < rows) multiply(sums, reader, stage.memory(), rows);
          if (ends) break;
          stage.release();
        }
        const Tile tile = stage.tile();
        stage.release();
        return tile;
      });
    });
  }
}

template <class Weights>
__global__ void __launch_bounds__(kMathThreads + kLoaderThreads, 1)
    product_kernel(const __grid_constant__ Params params) {
  Stage::init_barriers();
  const Tiles tiles(params);
  if (gpu::warp_index() < kMathThreads / gpu::kLanes) {
    compute_tiles<Weights>(params);
  } else {
    load_tiles<Weights>(params, tiles);
  }
}

}  // namespace ng::portable
