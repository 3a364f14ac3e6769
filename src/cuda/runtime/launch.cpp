#include "cuda/runtime/launch.hpp"

#include <utility>

namespace ng::gpu {
namespace {

thread_local bool next_may_start_early = true;

}  // namespace

void begin_call(bool starts_early) { next_may_start_early = starts_early; }

void launch(const void* kernel, const Grid& grid, Stream stream, const void* params) {
  Grid allowed = grid;
  allowed.starts_early &= std::exchange(next_may_start_early, true);
  with_config(allowed, stream, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(&params)), "launch a kernel");
  });
}

}  // namespace ng::gpu
