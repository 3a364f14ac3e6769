#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

GemmKernel fp8_thin_full_kernel(int columns) {
  if (columns == 64) return gemm_kernel<Fp8FullTiles<64, true>, Role::kFull>;
  if (columns == 96) return gemm_kernel<Fp8FullTiles<96, true>, Role::kFull>;
  if (columns == 128) return gemm_kernel<Fp8FullTiles<128, true>, Role::kFull>;
  if (columns == 160) return gemm_kernel<Fp8FullTiles<160, true>, Role::kFull>;
  return gemm_kernel<Fp8FullTiles<192, true>, Role::kFull>;
}

}  // namespace ng::sm90
