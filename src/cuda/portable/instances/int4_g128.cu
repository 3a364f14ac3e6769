#include "cuda/formats/int4.cuh"
#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kInt4G128>();
