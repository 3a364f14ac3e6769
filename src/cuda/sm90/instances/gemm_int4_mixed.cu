#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/int4_tiles.cuh"

namespace ng::sm90 {

GemmKernel int4_mixed_kernel() { return gemm_kernel<Int4Tiles<256, 128>, Role::kMixed>; }

}  // namespace ng::sm90
