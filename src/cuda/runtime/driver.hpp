// Driver functions are looked up at run time, so that the library loads on machines without a driver.
#pragma once

#include <cuda.h>

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

template <class Function>
Function* driver_function(const char* name, unsigned since = 12000) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, since, cudaEnableDefault, nullptr),
        "look up a driver function");
  if (function == nullptr) fail(NG_UNSUPPORTED_DEVICE, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

// A green context's SMs may be any of the device's, and only the two of a TPC are sure to share a GPC.
inline constexpr int kSureCluster = 2;

// Unlike some queries of a stream, this one leaves its capture valid.
inline bool has_room_for_cluster(Stream stream, int ctas) {
  if (ctas <= kSureCluster) return true;
  static const auto green_context_of = [] {
    constexpr int kSince = 12040;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return driver < kSince ? nullptr
                           : driver_function<decltype(cuStreamGetGreenCtx)>("cuStreamGetGreenCtx", kSince);
  }();
  CUgreenCtx green = nullptr;
  if (green_context_of != nullptr) green_context_of(static_cast<CUstream>(stream.handle), &green);
  return green == nullptr;
}

}  // namespace ng::gpu
