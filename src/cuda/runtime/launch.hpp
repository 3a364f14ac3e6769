// Loading and launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <array>

#include "core/error.hpp"

namespace ng::gpu {

inline void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // leave no error pending for the next call
  fail(NG_RUNTIME_ERROR, "CUDA could not ", action, ": ", cudaGetErrorString(result));
}

// Defeats lazy loading, which would otherwise synchronise the device at a kernel's first launch.
template <class Params>
void load_kernel(void (*kernel)(Params), int max_shared_bytes = 0) {
  const auto* address = reinterpret_cast<const void*>(kernel);
  check(cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes),
        "load a kernel");
  // Otherwise an SM is set up for one kernel's needs, and the next cannot join it there.
  if (max_shared_bytes > 0) {
    check(cudaFuncSetAttribute(address, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "load a kernel");
  }
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  bool starts_early = true;
  unsigned cluster = 1;  // blocks
};

// Where a call's kernels run. Those of a call that is limited to some SMs do not start early, since they
// would wait on the SMs that the caller wants left free.
struct Placement {
  void* stream;
  int sms;
  bool whole_device;

  [[nodiscard]] Grid grid(int blocks, int threads, int shared_bytes = 0) const {
    return {static_cast<unsigned>(blocks), static_cast<unsigned>(threads), shared_bytes, whole_device};
  }
};

// Calls use(the grid as CUDA describes it).
template <class Use>
void with_config(const Grid& grid, void* stream, Use use) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = grid.starts_early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  use(cudaLaunchConfig_t{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                         static_cast<cudaStream_t>(stream), attributes.data(), grid.cluster > 1 ? 2U : 1U});
}

// Unless grid.starts_early is off, the kernel may start before the stream's previous one has finished: it
// must call ptx::griddepcontrol_wait() before it reads or writes global memory.
template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, void* stream, const Params& params) {
  with_config(grid, stream, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
  });
}

}  // namespace ng::gpu
