#include "cuda/portable/product_kernel.cuh"

namespace ng::portable {

Kernel int4_kernel() { return product_kernel<Int4Weights<kScaleBlock>>; }

}  // namespace ng::portable
