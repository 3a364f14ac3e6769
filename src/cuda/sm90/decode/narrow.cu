#include "cuda/sm90/decode/narrow.hpp"

#include <utility>

#include "cuda/formats/fp8.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/mxfp4.cuh"
#include "cuda/formats/mxfp8.cuh"
#include "cuda/sm90/decode/narrow_combine.cuh"
#include "cuda/sm90/decode/narrow_kernel.cuh"

namespace ng::sm90 {
namespace {

template <size_t kRow>
const void* function_for() {
  constexpr Kernel kKernel = kKernels[kRow];
  if constexpr (kKernel.family == Family::kPairUp || kKernel.family == Family::kPairDown) {
    return reinterpret_cast<const void*>(
        narrow::kernel<Config<kKernel.format, kKernel.mma, kKernel.family, kNarrowTileM, kKernel.tile_n,
                              kKernel.features>>);
  } else {
    return nullptr;
  }
}

template <size_t... kRows>
auto functions_of(std::index_sequence<kRows...> /*rows*/) {
  return std::array{function_for<kRows>()...};
}

const auto kFunctions = functions_of(std::make_index_sequence<kKernels.size()>());

}  // namespace

const void* narrow_function_of(const Kernel& pair_kernel) {
  return kFunctions.at(&pair_kernel - kKernels.data());
}

void load_narrow_kernels(int shared_bytes) {
  for (const void* function : kFunctions) {
    if (function != nullptr) gpu::load_kernel(function, shared_bytes);
  }
  gpu::load_kernel(narrow::combine_kernel, 1);  // with any shared memory, it can share an SM with the others
}

void launch_narrow_combine(const DecodeParams& params, const gpu::Placement& placement) {
  const int ctas =
      std::min(ceil_div(params.tokens * params.n_tiles.value, narrow::kCombineWarps), placement.sms);
  gpu::Grid grid = placement.grid(ctas, narrow::kCombineWarps * gpu::kLanes);
  grid.starts_early = true;
  gpu::launch(narrow::combine_kernel, grid, placement.stream, params);
}

}  // namespace ng::sm90
