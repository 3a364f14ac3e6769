#include "cuda/formats/fp8.cuh"
#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kFp8>();
