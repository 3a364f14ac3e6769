#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/fp8_tiles.cuh"

namespace ng::sm90 {

GemmKernel fp8_unpromoted_kernel(int columns) {
  if (columns == 128) return gemm_kernel<Fp8FullTiles<128, false>, Role::kFull>;
  if (columns == 192) return gemm_kernel<Fp8FullTiles<192, false>, Role::kFull>;
  return gemm_kernel<Fp8FullTiles<256, false>, Role::kFull>;
}

}  // namespace ng::sm90
