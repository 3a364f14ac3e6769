#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kInt4G32, ng::MmaType::kBfloat16>();
template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kInt4G32, ng::MmaType::kFloat16>();
