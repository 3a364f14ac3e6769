#include "cuda/sm90/prelude.hpp"

#include "cuda/parts/fragment_order.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::sm90 {
namespace {

constexpr int kCounters = 2;
constexpr int kThreads = 512;
constexpr int kCtasOnSm = 2;
constexpr int kLoadsInFlight = 4;
constexpr int kWarpColumns = gpu::kLanes * gpu::kLaneValues;

__global__ void zero_tickets(int* counters) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  counters[threadIdx.x] = 0;
}

// A row of the grid takes a group, and a warp takes a run of columns of one token at a time.
__global__ void __launch_bounds__(kThreads, kCtasOnSm)
    reorder_tokens(const __grid_constant__ Prelude params) {
  constexpr int kRunColumns = kLoadsInFlight * kWarpColumns;
  ptx::griddepcontrol_launch_dependents();
  const View &from = params.tokens, &to = params.reordered;
  const auto columns = static_cast<int>(from.cols), runs = ceil_div(columns, kRunColumns);
  const int warps = gridDim.x * (kThreads / gpu::kLanes),
            warp = (blockIdx.x * kThreads + threadIdx.x) / gpu::kLanes;
  ptx::griddepcontrol_wait();
  if (params.tickets != nullptr && blockIdx.x + blockIdx.y == 0 && threadIdx.x < kCounters)
    params.tickets[threadIdx.x] = 0;

  for (int group = blockIdx.y; group < from.groups; group += gridDim.y) {
    const int64_t rows =
        params.counts.present()
            ? min(gpu::load_integer(params.counts, group * params.counts.col_stride), from.rows)
            : from.rows;
    int64_t row = warp / runs;
    for (int run = warp % runs; row < rows;) {
      const int first = run * kRunColumns + gpu::lane_index() * gpu::kLaneValues;
      const uint8_t* source = static_cast<const uint8_t*>(from.data) + from.offset(group, row, first);
      uint8_t* destination = static_cast<uint8_t*>(to.data) + to.offset(group, row, first & -kScaleBlock);
      uint4 bytes[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * kWarpColumns < columns)
          bytes[i] = __ldcs(reinterpret_cast<const uint4*>(source + i * kWarpColumns));
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        gpu::store_k_tile(destination + i * kWarpColumns, bytes[i],
                          (first & -kScaleBlock) + i * kWarpColumns < columns, true);
      row += (run + warps) / runs;
      run = (run + warps) % runs;
    }
  }
}

}  // namespace

// With any shared memory, they can share an SM with a GEMM.
void load_prelude_kernels() {
  gpu::load_kernel(zero_tickets, 1);
  gpu::load_kernel(reorder_tokens, 1);
}

void launch_prelude(const Prelude& prelude, const gpu::Placement& placement) {
  const View& tokens = prelude.tokens;
  if (tokens.present()) {
    const int most = placement.whole_device ? kCtasOnSm * placement.sms : placement.sms;
    const int64_t row_runs = ceil_div(tokens.cols, kLoadsInFlight * kWarpColumns);
    gpu::Grid grid = placement.grid(1, kThreads);
    grid.ctas.y = std::min<int64_t>(tokens.groups, most);
    grid.ctas.x =
        std::min<int64_t>(ceil_div(tokens.rows * row_runs, kThreads / gpu::kLanes), most / grid.ctas.y);
    gpu::launch(reorder_tokens, grid, placement.stream, prelude);
  } else if (prelude.tickets != nullptr) {
    gpu::launch(zero_tickets, placement.grid(1, kCounters), placement.stream, prelude.tickets);
  }
}

}  // namespace ng::sm90
