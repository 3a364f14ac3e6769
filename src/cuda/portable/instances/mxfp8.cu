#include "cuda/formats/mxfp8.cuh"
#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kMxfp8>();
