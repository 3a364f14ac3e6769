#include "cuda/portable/product_kernel.cuh"

namespace ng::portable {

Kernel fp8_kernel() { return product_kernel<Fp8Weights>; }

}  // namespace ng::portable
