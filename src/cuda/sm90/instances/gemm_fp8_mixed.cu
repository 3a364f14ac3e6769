#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

GemmKernel fp8_mixed_kernel() { return gemm_kernel<Fp8MixedTiles, Role::kMixed>; }

}  // namespace ng::sm90
