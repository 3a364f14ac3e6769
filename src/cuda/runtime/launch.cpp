#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

void launch(const void* kernel, const Grid& grid, Stream stream, const void* params) {
  with_config(grid, stream, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(&params)), "launch a kernel");
  });
}

}  // namespace ng::gpu
