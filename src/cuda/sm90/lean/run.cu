// Loading and launching the lean kernels.
#include <utility>

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/lean/kernel.cuh"
#include "cuda/sm90/lean/run.hpp"

namespace ng::sm90 {
namespace {

template <size_t... kRows>
auto functions_of(std::index_sequence<kRows...> /*rows*/) {
  return std::array{
      lean::kernel<kLeanKernels[kRows].format, kLeanKernels[kRows].tokens, kLeanKernels[kRows].rows>...};
}

const auto kFunctions = functions_of(std::make_index_sequence<kLeanKernels.size()>());

lean::RowTable rows_of(const gpu::ScaleTable& table, int64_t groups) {
  return {static_cast<const uint8_t*>(table.data), bytes_of(table.dtype, table.row_stride), table.row_shift,
          static_cast<int>(bytes_of(table.dtype, groups))};
}

}  // namespace

void load_lean_kernels(const Device& device) {
  for (const auto function : kFunctions) gpu::load_kernel(function, device.shared_bytes);
}

void run(const LeanPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const View& a = problem.a;
  const Weights& b = problem.b;
  const InputScaling& scaling = problem.a_scaling;
  const LeanLayout layout = layout_for(plan, problem);
  const int64_t groups = ceil_div(b.cols, b.scales.block_cols);
  const lean::Params params{
      .weights = static_cast<const uint8_t*>(b.data),
      .tokens = static_cast<const uint8_t*>(a.data),
      .weight_pitch = bytes_of(b.dtype, b.row_stride),
      .token_pitch = bytes_of(a.dtype, a.row_stride),
      .m = static_cast<int>(a.rows),
      .n = static_cast<int>(b.rows),
      .k = static_cast<int>(b.cols),
      .strips = plan.strips,
      .stages = plan.stages,
      .prefetch_bytes = std::min(plan.prefetch * kLeanRowBytes, static_cast<int>(bytes_of(b.dtype, b.cols))),
      .k_tiles = Divisor::of(layout.k_tiles),
      .split_k = Divisor::of(plan.split_k),
      .token_dtype = a.dtype,
      .scale_dtype = b.scales.dtype,
      .scale_step =
          groups > 1 || is_group_scaled(b.format) ? static_cast<int>(bytes_of(b.scales.dtype, 1)) : 0,
      .per_row = !scaling.per_group && !scaling.static_scale.present(),
      .static_scale = scaling.static_scale.data,
      .layout = layout,
      .scales = rows_of(gpu::ScaleTable(b), groups),
      .zeros = rows_of(gpu::table_of(b, b.zeros), groups),
      .token_scales = gpu::ScaleTable(a),
      .global_scales = gpu::table_of(b, b.global_scales),
      .out = problem.out,
      .bias = problem.bias,
      .add = problem.add};
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  gpu::launch(kFunctions.at(plan.kernel),
              placement.grid(static_cast<int>(plan.ctas(problem)), plan.warps() * gpu::kLanes, layout.end),
              placement.stream, params);
}

}  // namespace ng::sm90
