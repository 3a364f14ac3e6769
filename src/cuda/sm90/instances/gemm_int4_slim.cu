#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/int4_tiles.cuh"

namespace ng::sm90 {

GemmKernel int4_slim_kernel() { return gemm_kernel<Int4Tiles<128, 128>, Role::kSlim>; }

}  // namespace ng::sm90
