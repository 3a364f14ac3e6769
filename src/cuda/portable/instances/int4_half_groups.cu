#include "cuda/portable/product_kernel.cuh"

namespace ng::portable {

Kernel int4_half_group_kernel() { return product_kernel<Int4Weights<kScaleBlock / 2>>; }

}  // namespace ng::portable
