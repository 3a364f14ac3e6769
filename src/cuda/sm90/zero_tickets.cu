#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/instances.hpp"

namespace ng::sm90 {
namespace {

__global__ void zero_tickets(int* counters) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  counters[threadIdx.x] = 0;
}

}  // namespace

const void* zero_tickets_function() { return reinterpret_cast<const void*>(zero_tickets); }

}  // namespace ng::sm90
