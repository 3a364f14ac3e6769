#include "cuda/sm90/convert.hpp"

#include "cuda/formats/int4.cuh"
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 8;

struct Params {
  const uint8_t* from;
  int64_t row_bytes;
  gpu::ScaleTable scales;
  int first_row, groups;
  Divisor row_groups;
  gpu::GroupRows to;
};

// Eight lanes take a group.
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ Params params) {
  constexpr int kAtOnce = kThreads / gpu::kGroupLanes;
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
  const gpu::Traits<WeightFormat::kInt4G128> table;
  const int own = threadIdx.x % gpu::kGroupLanes;
#pragma unroll 1
  for (int first = blockIdx.x * kInFlight * kAtOnce + threadIdx.x / gpu::kGroupLanes; first < params.groups;
       first += gridDim.x * kInFlight * kAtOnce) {
    const auto place_of = [&](int i) {
      const int group = min(first + i * kAtOnce, params.groups - 1), row = params.row_groups.quotient(group);
      return int2{row, group - row * params.row_groups.value};
    };
    uint2 nibbles[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [row, k_tile] = place_of(i);
      nibbles[i] = __ldcs(
          reinterpret_cast<const uint2*>(params.from + row * params.row_bytes + k_tile * kTileK / 2) + own);
    }
    static_assert(kInFlight == gpu::kGroupLanes);  // each lane converts one of the scales
    const auto [own_row, own_k_tile] = place_of(own);
    const float scale = gpu::load_scale(params.scales.address(0, params.first_row + own_row, own_k_tile),
                                        params.scales.dtype);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [row, k_tile] = place_of(i);
      const uint2 low = table.decode8(nibbles[i].x), high = table.decode8(nibbles[i].y);
      if (first + i * kAtOnce < params.groups)
        reinterpret_cast<uint4*>(params.to.data + row * params.to.row_bytes + k_tile * kTileK)[own] = {
            low.x, low.y, high.x, high.y};
    }
    if (first + own * kAtOnce < params.groups) params.to.scale(own_row, own_k_tile) = scale;
  }
}

}  // namespace

void load_convert_kernel() { gpu::load_kernel(convert_kernel, 1); }

void convert_weights(const Weights& weights, int64_t first_row, const View& to,
                     const gpu::Placement& placement) {
  const auto row_groups = static_cast<int>(weights.cols / kTileK);
  const Params params{.from = static_cast<const uint8_t*>(from_row(weights, first_row).data),
                      .row_bytes = bytes_of(weights.dtype, weights.row_stride),
                      .scales = gpu::ScaleTable(weights),
                      .first_row = static_cast<int>(first_row),
                      .groups = static_cast<int>(to.rows) * row_groups,
                      .row_groups = Divisor::of(row_groups),
                      .to = gpu::GroupRows(to)};
  const int ctas = ceil_div(params.groups, kInFlight * kThreads / gpu::kGroupLanes);
  gpu::launch(convert_kernel, gpu::limited_grid(ctas, kThreads, placement.max_ctas()), placement.stream,
              params);
}

}  // namespace ng::sm90
