#include "cuda/portable/gemm_kernel.cuh"

template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kNvfp4, ng::MmaType::kBfloat16>();
template ng::portable::Kernel ng::portable::compiled<ng::WeightFormat::kNvfp4, ng::MmaType::kFloat16>();
