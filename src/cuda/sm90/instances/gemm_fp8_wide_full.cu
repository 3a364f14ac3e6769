#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

GemmKernel fp8_wide_full_kernel() { return gemm_kernel<Fp8FullTiles<256, true>, Role::kFull>; }

}  // namespace ng::sm90
