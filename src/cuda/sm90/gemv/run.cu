#include "cuda/sm90/gemv/run.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/gemv/kernel.cuh"

namespace ng::sm90 {
namespace {

const std::array kFunctions{gemv::kernel<1>, gemv::kernel<2>};  // by depth

}  // namespace

// Loads in flight need room in L1, so these do not ask for all of it as shared memory.
void load_gemv_kernels() {
  for (const auto function : kFunctions) gpu::load_kernel(function);
}

void run(const GemvPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const View &a = problem.a, &b = problem.b;
  const StaticScale& fixed = problem.a_scaling.static_scale;
  const gemv::Params params{.weights = static_cast<const uint8_t*>(b.data),
                            .token = static_cast<const uint8_t*>(a.data),
                            .weight_pitch = static_cast<int>(b.row_stride),
                            .k_tiles = static_cast<int>(b.cols / kTileK),
                            .token_dtype = a.dtype,
                            .by_row = !problem.a_scaling.per_group && !fixed.present(),
                            .late_scales = problem.b.has_row_scales(),
                            .static_scale = fixed.data,
                            .scales = gpu::ScaleTable(b),
                            .out = problem.out,
                            .bias = problem.bias,
                            .add = problem.add};
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  gpu::launch(kFunctions.at(plan.depth - 1),
              placement.grid(static_cast<int>(b.rows / kStripRows), plan.warps(problem) * gpu::kLanes),
              placement.stream, params);
}

}  // namespace ng::sm90
