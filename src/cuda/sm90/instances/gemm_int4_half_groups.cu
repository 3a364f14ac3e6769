#include "cuda/sm90/gemm/gemm_kernel.cuh"
#include "cuda/sm90/tiles/int4_tiles.cuh"

namespace ng::sm90 {

GemmKernel int4_half_group_slim_kernel() { return gemm_kernel<Int4Tiles<128, 64>, Role::kSlim>; }
GemmKernel int4_half_group_mixed_kernel() { return gemm_kernel<Int4Tiles<256, 64>, Role::kMixed>; }

}  // namespace ng::sm90
