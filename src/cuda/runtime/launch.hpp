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

// This defeats lazy loading, which would otherwise synchronise the device at a kernel's first launch.
inline void load_kernel(const void* kernel, int max_shared_bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes),
        "load a kernel");
  // Otherwise an SM is set up for one kernel's needs, and the next cannot join it there.
  if (max_shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "load a kernel");
  }
}

template <class Params>
void load_kernel(void (*kernel)(Params), int max_shared_bytes = 0) {
  load_kernel(reinterpret_cast<const void*>(kernel), max_shared_bytes);
}

struct Grid {
  dim3 ctas;
  dim3 threads;
  int shared_bytes = 0;
  bool starts_early = true;
  unsigned cluster = 1;  // CTAs
  // Whether a cluster's CTAs may go to any SM that has room. Otherwise, if two of them could share an SM,
  // they can wait for a rival that holds more than half of the SMs. But two may then do so, while others
  // idle.
  bool balances = false;
};

// For a kernel that loops over the CTAs that were not launched. A `max_ctas` of 0 is no limit.
inline Grid limited_grid(int64_t ctas, int threads, int max_ctas) {
  const int64_t launched = std::min<int64_t>(ctas, max_ctas > 0 ? max_ctas : INT32_MAX);
  return {static_cast<unsigned>(launched), static_cast<unsigned>(threads), 0, max_ctas <= 0};
}

// Where a call's kernels run. Those of a call that is limited to some SMs do not start early, since they
// would wait on the SMs that the caller wants left free. Their clusters are balanced, since a rival may hold
// those.
struct Placement {
  Stream stream;
  int sms;
  bool whole_device;

  Placement(Stream stream, const Options& options, int device_sms)
      : stream(stream), sms(options.sms_of(device_sms)), whole_device(sms == device_sms) {}

  [[nodiscard]] int max_ctas() const { return whole_device ? 0 : sms; }

  [[nodiscard]] Grid grid(int ctas, int threads, int shared_bytes = 0) const {
    return {.ctas = static_cast<unsigned>(ctas),
            .threads = static_cast<unsigned>(threads),
            .shared_bytes = shared_bytes,
            .starts_early = whole_device,
            .balances = !whole_device};
  }
};

// Calls use(the grid as CUDA describes it).
template <class Use>
void with_config(const Grid& grid, Stream stream, Use use) {
  std::array<cudaLaunchAttribute, 3> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = grid.starts_early ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  attributes[2].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
  attributes[2].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const unsigned in_use = stream.portable ? 0 : grid.cluster == 1 ? 1 : grid.balances ? 3 : 2;
  use(cudaLaunchConfig_t{grid.ctas, grid.threads, static_cast<size_t>(grid.shared_bytes),
                         static_cast<cudaStream_t>(stream.handle), attributes.data(), in_use});
}

// Unless grid.starts_early is off, the kernel may start before the stream's previous one has finished: it
// must call ptx::griddepcontrol_wait() before it reads or writes global memory.
void launch(const void* kernel, const Grid& grid, Stream stream, const void* params);

// Says whether the next kernel that this thread launches, a call's first, may start early behind any kernel.
// If not, it does so only in a graph, behind one of ours. No call can then hold SMs while others' work runs
// before it.
void begin_call(bool starts_early);

template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, Stream stream, const Params& params) {
  launch(reinterpret_cast<const void*>(kernel), grid, stream, &params);
}

}  // namespace ng::gpu
