// For the files in instances/, which share out the rows of kKernels so that they compile in parallel.
#pragma once

#include "cuda/sm90/decode/expert_kernel.cuh"
#include "cuda/sm90/decode/pair_down_kernel.cuh"
#include "cuda/sm90/decode/pair_up_kernel.cuh"
#include "cuda/sm90/gemm_kernel.cuh"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/moe_kernel.cuh"

namespace ng::sm90 {

template <class Config>
Functions functions_for() {
  const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  if constexpr (is_gemm(Config::kFamily)) {
    return {address(gemm::kernel<Config>)};
  } else if constexpr (Config::kFamily == Family::kMoe) {
    return {address(moe::kernel<Config>)};
  } else if constexpr (Config::kFamily == Family::kDecodeUp) {
    return {address(pair_up::kernel<Config>), address(by_expert::kernel<Config>)};
  } else {
    static_assert(Config::kFamily == Family::kDecodeDown);
    return {address(pair_down::kernel<Config>), address(by_expert::kernel<Config>)};
  }
}

template <WeightFormat kFormat, MmaType kMma, Family kFamily, size_t kRow = 0>
Functions search(size_t row) {
  if constexpr (kRow < kKernels.size()) {
    constexpr Kernel kKernel = kKernels[kRow];
    if constexpr (kKernel.kind() == KernelKind{kFormat, kMma} && kKernel.family == kFamily) {
      if (row == kRow)
        return functions_for<
            Config<kFormat, kMma, kFamily, kKernel.max_tile_m(), kKernel.tile_n, kKernel.features>>();
    }
    return search<kFormat, kMma, kFamily, kRow + 1>(row);
  } else {
    return {};
  }
}

template <WeightFormat kFormat, MmaType kMma, Family kFamily>
Functions compiled(size_t row) {
  return search<kFormat, kMma, kFamily>(row);
}

}  // namespace ng::sm90

#define NG_COMPILE(FORMAT, MMA, FAMILY) \
  template ng::sm90::Functions          \
  ng::sm90::compiled<ng::WeightFormat::FORMAT, ng::MmaType::MMA, ng::sm90::Family::FAMILY>(size_t)
