#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

GemmKernel fp8_slim_kernel() { return gemm_kernel<Fp8SlimTiles, Role::kSlim>; }

}  // namespace ng::sm90
