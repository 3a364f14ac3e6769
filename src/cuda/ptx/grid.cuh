// Programmatic dependent launch. Ada lacks it, and its kernels never start early.
#pragma once

namespace ng::ptx {

// Returns once the stream's previous kernel has finished and its writes are visible.
__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel become resident. It publishes no data.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, and the next kernel sees from its start all that this thread has seen. By the PTX manual's
// griddepcontrol, a release fence of GPU scope before the trigger synchronises with the start of the
// dependent grid.
__device__ __forceinline__ void fence_and_launch_dependents() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  griddepcontrol_launch_dependents();
}

}  // namespace ng::ptx
