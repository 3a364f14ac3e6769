// Driver functions are looked up at run time, so that the library loads on machines without a driver.
#pragma once

#include <cuda.h>

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault, nullptr),
        "look up a driver function");
  if (function == nullptr) fail(NG_UNSUPPORTED_DEVICE, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace ng::gpu
