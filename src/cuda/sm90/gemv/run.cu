#include "cuda/sm90/gemv/run.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/gemv/kernel.cuh"

namespace ng::sm90 {
namespace {

using gemv::Tokens;

struct Compiled {
  int depth;
  Tokens tokens;
  void (*function)(gemv::Params);
};

template <int kDepth, Tokens kTokens>
constexpr Compiled kCompiled{kDepth, kTokens, gemv::kernel<kDepth, kTokens>};

const std::array kFunctions{kCompiled<1, Tokens::kOne>, kCompiled<1, Tokens::kOneToQuantize>,
                            kCompiled<1, Tokens::kSeveral>, kCompiled<2, Tokens::kOne>,
                            kCompiled<2, Tokens::kOneToQuantize>};

}  // namespace

// Loads in flight need room in L1, so these do not ask for all of it as shared memory.
void load_gemv_kernels() {
  for (const Compiled& kernel : kFunctions)
    gpu::allow_shared_bytes(reinterpret_cast<const void*>(kernel.function),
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
  const auto* kernel = std::ranges::find_if(
      kFunctions, [&](const Compiled& one) { return one.depth == plan.depth && one.tokens == tokens; });
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  gpu::launch(kernel->function,
              placement.grid(static_cast<int>(b.rows / kStripRows), plan.warps(problem) * gpu::kLanes,
                             gemv::shared_bytes(k_tiles, params.m)),
              placement.stream, params);
}

}  // namespace ng::sm90
