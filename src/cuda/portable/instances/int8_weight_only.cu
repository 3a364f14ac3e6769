#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kInt8, ng::MmaType::kBfloat16>();
template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kInt8, ng::MmaType::kFloat16>();
