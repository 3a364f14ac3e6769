// Loading and launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "core/problem.hpp"

namespace ng::gpu {

inline void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // leave no error pending for the next call
  if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorInvalidDeviceFunction) {
    fail(NG_UNSUPPORTED_DEVICE,
         "this build has no kernels for this GPU; install a wheel, or add its compute capability ",
         "to GPUS (make) or NG_OTHER_GPUS (CMake)");
  }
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

// For a kernel that loops over the blocks that were not launched. A `max_blocks` of 0 is no limit.
inline Grid limited_grid(int64_t blocks, int threads, int max_blocks) {
  const int64_t launched = std::min<int64_t>(blocks, max_blocks > 0 ? max_blocks : INT32_MAX);
  return {static_cast<unsigned>(launched), static_cast<unsigned>(threads), 0, max_blocks <= 0};
}

// Where a call's kernels run. Those of a call that is limited to some SMs do not start early, since they
// would wait on the SMs that the caller wants left free.
struct Placement {
  Stream stream;
  int sms;
  bool whole_device;

  Placement(Stream stream, const Options& options, int device_sms)
      : stream(stream), sms(options.sms_of(device_sms)), whole_device(sms == device_sms) {}

  [[nodiscard]] int max_blocks() const { return whole_device ? 0 : sms; }

  [[nodiscard]] Grid grid(int blocks, int threads, int shared_bytes = 0) const {
    return {static_cast<unsigned>(blocks), static_cast<unsigned>(threads), shared_bytes, whole_device};
  }
};

// Calls use(the grid as CUDA describes it).
template <class Use>
void with_config(const Grid& grid, Stream stream, Use use) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = grid.starts_early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned in_use = stream.portable ? 0 : grid.cluster > 1 ? 2 : 1;
  use(cudaLaunchConfig_t{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                         static_cast<cudaStream_t>(stream.handle), attributes.data(), in_use});
}

// Unless grid.starts_early is off, the kernel may start before the stream's previous one has finished: it
// must call ptx::griddepcontrol_wait() before it reads or writes global memory.
template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, Stream stream, const Params& params) {
  with_config(grid, stream, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
  });
}

}  // namespace ng::gpu
