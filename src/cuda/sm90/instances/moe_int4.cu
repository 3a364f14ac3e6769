#include "cuda/sm90/moe/moe_kernel.cuh"
#include "cuda/sm90/tiles/int4_tiles.cuh"

namespace ng::sm90 {

MoeKernel int4_moe_kernel() { return moe_kernel<Int4Tiles<256, 128>>; }

}  // namespace ng::sm90
