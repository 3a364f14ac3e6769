#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/gemm/gemm_kernel.hpp"

namespace ng::sm90 {
namespace {

__global__ void zero_tickets(int* counters) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  counters[threadIdx.x] = 0;
}

}  // namespace

ZeroKernel zero_tickets_kernel() { return zero_tickets; }

}  // namespace ng::sm90
