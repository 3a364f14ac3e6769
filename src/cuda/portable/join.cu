// Adds up the parts of split-K in their order, and finishes their tiles.
#include "cuda/portable/epilogue.cuh"

namespace ng::portable {
namespace {

__global__ void __launch_bounds__(kConsumerThreads, 1) join_parts(const __grid_constant__ Params params) {
  const Tiles tiles(params);
  for (int index = static_cast<int>(blockIdx.x); index < tiles.count();
       index += static_cast<int>(gridDim.x)) {
    Tile tile = tiles[index];
    if (tile.group < 0) continue;
    int half = 0;
    with_tile_m(tile.rows, [&]<int kTileM>(TileM<kTileM>) {
      accumulate_and_store<kTileM>(params, false, params.out.present(), [&](Accumulators<kTileM>& accum) {
        tile.half = half++;
#pragma unroll(kTileM <= 32 ? 4 : 1)
        for (tile.part = 0; tile.part < params.schedule.split_k.value; ++tile.part)
          add_part(params, tile, accum);
        return tile;
      });
    });
  }
}

}  // namespace

Kernel join_kernel() { return join_parts; }

}  // namespace ng::portable
