#include "cuda/sm90/gemv/run.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/gemv/kernel.cuh"

namespace ng::sm90 {
namespace {

using gemv::Tokens;
using Function = void (*)(gemv::Params);

// In the order of Tokens, for a burst of 1 and then of 2.
const std::array<Function, 5> kFunctions{
    gemv::kernel<1, Tokens::kOne>, gemv::kernel<1, Tokens::kOneToQuantize>, gemv::kernel<1, Tokens::kSeveral>,
    gemv::kernel<2, Tokens::kOne>, gemv::kernel<2, Tokens::kOneToQuantize>};

}  // namespace

// Loads in flight need room in L1, so these do not ask for all of it as shared memory.
void load_gemv_kernels() {
  for (const Function function : kFunctions)
    gpu::allow_shared_bytes(reinterpret_cast<const void*>(function),
                            gemv::shared_bytes(kGemvWarps, kMaxGemvRows));
}

void run(const GemvPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const View &a = problem.a, &b = problem.b;
  const StaticScale& fixed = problem.a_scaling.static_scale;
  const auto k_tiles = static_cast<int>(b.cols / kTileK);
  const gemv::Params params{.weights = static_cast<const uint8_t*>(b.data),
                            .tokens = static_cast<const uint8_t*>(a.data),
                            .weight_pitch = static_cast<int>(b.row_stride),
                            .token_pitch = static_cast<int>(a.row_stride),
                            .m = static_cast<int>(a.rows),
                            .k_tiles = Divisor::of(k_tiles),
                            .pitch = gemv::pitch_for(k_tiles),
                            .token_dtype = a.dtype,
                            .by_row = !problem.a_scaling.per_group && !fixed.present(),
                            .late_scales = problem.b.has_row_scales(),
                            .static_scale = fixed.data,
                            .scales = gpu::ScaleTable(b),
                            .token_scales = gpu::ScaleTable(a),
                            .out = problem.out,
                            .bias = problem.bias,
                            .add = problem.add};
  const Tokens tokens = a.dtype != NG_E4M3 ? Tokens::kOneToQuantize
                        : a.rows > 1       ? Tokens::kSeveral
                                           : Tokens::kOne;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  gpu::launch(kFunctions.at(3 * (plan.burst - 1) + static_cast<int>(tokens)),
              placement.grid(static_cast<int>(b.rows / kStripRows), plan.warps(problem) * gpu::kLanes,
                             gemv::shared_bytes(k_tiles, params.m)),
              placement.stream, params);
}

}  // namespace ng::sm90
