// For the files in instances/, which share out the rows of kKernels so that they compile in parallel.
#pragma once

#include "cuda/sm90/decode/pair_down_kernel.cuh"
#include "cuda/sm90/decode/pair_up_kernel.cuh"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/moe_kernel.cuh"

namespace ng::sm90 {

template <class Config>
const void* function_for() {
  if constexpr (is_gemm(Config::kFamily)) {
    return reinterpret_cast<const void*>(gemm::kernel<Config>);
  } else if constexpr (Config::kFamily == Family::kMoe) {
    return reinterpret_cast<const void*>(moe::kernel<Config>);
  } else if constexpr (Config::kFamily == Family::kPairUp) {
    return reinterpret_cast<const void*>(pair_up::kernel<Config>);
  } else {
    static_assert(Config::kFamily == Family::kPairDown);
    return reinterpret_cast<const void*>(pair_down::kernel<Config>);
  }
}

template <WeightFormat kFormat, MmaType kMma, Family kFamily, size_t kRow = 0>
const void* search(size_t row) {
  if constexpr (kRow < kKernels.size()) {
    constexpr Kernel kKernel = kKernels[kRow];
    if constexpr (kKernel.kind() == KernelKind{kFormat, kMma} && kKernel.family == kFamily) {
      if (row == kRow)
        return function_for<
            Config<kFormat, kMma, kFamily, kKernel.max_tile_m(), kKernel.tile_n, kKernel.features>>();
    }
    return search<kFormat, kMma, kFamily, kRow + 1>(row);
  } else {
    return nullptr;
  }
}

template <WeightFormat kFormat, MmaType kMma, Family kFamily>
const void* compiled(size_t row) {
  return search<kFormat, kMma, kFamily>(row);
}

}  // namespace ng::sm90

#define NG_COMPILE(FORMAT, MMA, FAMILY) \
  template const void*                  \
  ng::sm90::compiled<ng::WeightFormat::FORMAT, ng::MmaType::MMA, ng::sm90::Family::FAMILY>(size_t)
