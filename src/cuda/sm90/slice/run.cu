// Loading and launching the kernels of sm90-slices.
#include "cuda/sm90/slice/run.hpp"

#include <utility>

#include "cuda/quantize/quantize.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/slice/kernel.cuh"

namespace ng::sm90 {
namespace {

template <size_t... kRows>
auto functions_of(std::index_sequence<kRows...> /*rows*/) {
  return std::array{slice::kernel<kSliceKernels[kRows].rows_b, kSliceKernels[kRows].swap_ab>...};
}

const auto kFunctions = functions_of(std::make_index_sequence<kSliceKernels.size()>());

slice::Scales scales_of(const View& operand) {
  const gpu::ScaleTable table(operand);
  return {static_cast<const float*>(table.data), table.row_stride, table.k_stride, table.row_shift};
}

}  // namespace

void load_slice_kernels(const Device& device) {
  for (const auto function : kFunctions) gpu::load_kernel(function, device.shared_bytes);
}

void run(const SlicePlan& plan, const GemmProblem& given, const Device& device, const Context& context) {
  if (is_empty(given)) return;
  const gpu::Placement placement(context.stream, given.options, device.sms);
  const GemmProblem problem = gpu::with_quantized_a(given, context.workspace, placement);
  const View &a = problem.a, &b = problem.b, &out = problem.out;
  const slice::Params params{
      .weight_map = gpu::tensor_map(b, plan.tile_n),
      .token_map = gpu::tensor_map(a, static_cast<int>(a.rows)),
      .m = static_cast<int>(a.rows),
      .n = static_cast<int>(b.rows),
      .k_tiles = static_cast<int>(ceil_div(b.cols, kTileK)),
      .tile_n = plan.tile_n,
      .split_shift = plan.split_k / 2,
      .layout = layout_for(plan, problem),
      .weights = static_cast<const uint8_t*>(b.data),
      .weight_pitch = b.row_stride,
      .weight_scales = scales_of(b),
      .token_scales = scales_of(a),
      .stores_pairs = has_vector_rows(out) && out.dtype != NG_FLOAT32 && !problem.add.present(),
      .out = out,
      .bias = problem.bias,
      .add = problem.add};
  gpu::Grid grid = placement.grid(static_cast<int>(plan.ctas(problem)), slice::kThreads, params.layout.end);
  grid.cluster = plan.split_k;
  grid.balances = true;
  gpu::launch(kFunctions.at(kernel_for(plan, problem)), grid, placement.stream, params);
}

}  // namespace ng::sm90
