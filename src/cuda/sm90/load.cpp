// Loading the kernels of the table, and finding one to launch.
#include <utility>

#include "cuda/moe/prepare.hpp"
#include "cuda/sm90/convert.hpp"
#include "cuda/sm90/gemv/run.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/lean/run.hpp"
#include "cuda/sm90/prelude.hpp"
#include "cuda/sm90/run.hpp"
#include "cuda/sm90/slice/run.hpp"

namespace ng::sm90 {

const Functions& functions_of(const Kernel& kernel) {
  static const auto functions = []<size_t... kRows>(std::index_sequence<kRows...>) {
    return std::array{
        compiled<kKernels[kRows].format, kKernels[kRows].mma, kKernels[kRows].family>(kRows)...};
  }
  (std::make_index_sequence<kKernels.size()>());
  return functions.at(&kernel - kKernels.data());
}

void load_kernels(Device& device) {
  for (const Kernel& kernel : kKernels) {
    for (const void* function : {functions_of(kernel).main, functions_of(kernel).by_expert}) {
      if (function != nullptr) gpu::load_kernel(function, device.shared_bytes);
    }
  }
  gpu::load_prepare_kernels();
  load_prelude_kernels();
  load_convert_kernel();
  load_gemv_kernels();
  load_slice_kernels(device);
  load_lean_kernels(device);

  const void* large = functions_of(*find_kernel({WeightFormat::kFp8, MmaType::kE4m3}, Family::kLargeM)).main;
  device.clusters = {0, device.sms};
  for (unsigned size = 2; size <= kMaxCluster; ++size) {
    gpu::with_config(
        {size, kCtaThreads, device.shared_bytes, false, size}, {}, [&](const cudaLaunchConfig_t& config) {
          // A partition of a GPU may have no room for a size at all.
          if (cudaOccupancyMaxActiveClusters(&device.clusters.at(size), large, &config) != cudaSuccess)
            cudaGetLastError();
        });
  }
}

}  // namespace ng::sm90
