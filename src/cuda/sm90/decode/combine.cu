// The last kernel of sm90-experts. A warp sums 128 columns of a token's expert outputs, in slot order.
#include "cuda/sm90/decode/combine.hpp"

#include "cuda/moe/inputs.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::sm90 {
namespace {

constexpr int kCombineWarps = 8;

__global__ void __launch_bounds__(kCombineWarps* gpu::kLanes)
    combine_kernel(const __grid_constant__ DecodeParams params) {
  constexpr int kInFlight = 12;
  ptx::griddepcontrol_launch_dependents();
  const int lane = gpu::lane_index(), top_k = params.top_k.value;
  const gpu::Inputs& inputs = params.inputs;
#pragma unroll 1
  for (int piece = blockIdx.x * kCombineWarps + gpu::warp_index();
       piece < params.tokens * params.n_tiles.value; piece += gridDim.x * kCombineWarps) {
    const int token = params.n_tiles.quotient(piece), pair = token * top_k + min(lane, top_k - 1);
    const int column = (piece - token * params.n_tiles.value) * kHalfN + 4 * lane;
    const bool inside = column < params.n;
    // The up kernel has waited for the call's inputs.
    const float own_weight = inputs.weight_on_input ? 1.0F : gpu::router_weight(inputs, params.top_k, pair);
    const int64_t id = gpu::load_integer(inputs.ids, gpu::pair_offset(params.top_k, inputs.ids, pair));
    unsigned live = __ballot_sync(gpu::kWholeWarp, lane < top_k && gpu::expert_of(inputs, id) >= 0);
    ptx::griddepcontrol_wait();

    uint2 added{};
    if (inside && params.add != nullptr)
      added = *reinterpret_cast<const uint2*>(params.add + token * params.add_stride + column);
    const uint16_t* from = params.expert_outputs + token * top_k * params.n + column;
    float4 sums{};
#pragma unroll 1
    for (int first = 0; live != 0; first += kInFlight, live >>= kInFlight) {
      uint2 outputs[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (inside && (live >> i & 1) != 0)
          outputs[i] = *reinterpret_cast<const uint2*>(from + (first + i) * params.n);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(gpu::kWholeWarp, own_weight, first + i);
        const float2 low = gpu::unpack_bf16(outputs[i].x), high = gpu::unpack_bf16(outputs[i].y);
        if ((live >> i & 1) != 0)
          sums = {fmaf(low.x, weight, sums.x), fmaf(low.y, weight, sums.y), fmaf(high.x, weight, sums.z),
                  fmaf(high.y, weight, sums.w)};
      }
    }
    if (inside)
      *reinterpret_cast<uint2*>(params.out + token * params.out_stride + column) =
          gpu::finish_outputs(sums, params.routed_scale, added, params.out_dtype);
  }
}

}  // namespace

// With any shared memory, it can share an SM with the others.
void load_combine_kernel() { gpu::load_kernel(combine_kernel, 1); }

void launch_combine(const DecodeParams& params, const gpu::Placement& placement) {
  const int ctas = std::min(ceil_div(params.tokens * params.n_tiles.value, kCombineWarps), placement.sms);
  gpu::Grid grid = placement.grid(ctas, kCombineWarps * gpu::kLanes);
  grid.starts_early = true;
  gpu::launch(combine_kernel, grid, placement.stream, params);
}

}  // namespace ng::sm90
