// One kernel for each weight format and type of MMA serves every GEMM. Eight warps consume and four produce.
// CTAs never wait for each other.
#pragma once

#include "cuda/formats/weight_only.cuh"
#include "cuda/portable/epilogue.cuh"
#include "cuda/portable/loader.cuh"
#include "cuda/portable/multiply.cuh"

namespace ng::portable {

template <class Traits>
__device__ __forceinline__ void compute_tiles(const Params& params) {
  const Traits reader;
  Stage stage(params.layout);
#pragma unroll 1
  while (true) {
    stage.wait_full();
    const int rows = stage.tile().rows;
    if (rows == 0) return;
    with_tile_m(rows, [&]<int kTileM>(TileM<kTileM>) {
      accumulate_and_store<kTileM>(params, params.parts != nullptr, kWeightOnly<Traits>,
                                   [&](Accumulators<kTileM>& accum) {
#pragma unroll 1
                                     while (true) {
                                       stage.wait_full();
                                       if (kTileM > kStepM || warp_token() < rows)
                                         multiply(accum, reader, stage.memory(), rows);
                                       if (stage.tile().ends != 0) break;
                                       stage.release();
                                     }
                                     const Tile tile = stage.tile();
                                     stage.release();
                                     return tile;
                                   });
    });
  }
}

template <class Traits>
__global__ void __launch_bounds__(kConsumerThreads + kProducerThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  Stage::init_barriers();
  const Tiles tiles(params);
  if (gpu::warp_index() < kConsumerThreads / gpu::kLanes) {
    compute_tiles<Traits>(params);
  } else {
    load_tiles<Traits>(params, tiles);
  }
}

template <WeightFormat kFormat, MmaType kMma>
Kernel compiled() {
  return gemm_kernel<
      std::conditional_t<kMma == MmaType::kE4m3, gpu::Traits<kFormat>, gpu::WeightOnly<kFormat, kMma>>>;
}

}  // namespace ng::portable
