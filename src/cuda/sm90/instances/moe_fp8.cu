#include "cuda/sm90/moe/moe_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

MoeKernel fp8_moe_kernel() { return moe_kernel<Fp8MixedTiles>; }

}  // namespace ng::sm90
