// Programmatic dependent launch.
#pragma once

namespace ng::ptx {

// Returns once the stream's previous kernel has finished and its writes are visible.
__device__ __forceinline__ void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the stream's next kernel become resident. It publishes no data.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace ng::ptx
