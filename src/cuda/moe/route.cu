// Launching one of the two route kernels.
#include "cuda/moe/route.hpp"

#include "cuda/moe/route_by_cta.cuh"
#include "cuda/moe/route_by_warp.cuh"

namespace ng::gpu {
namespace {

using route::RouteParams;
using route::Scoring;
using route::Table;

struct Kernels {
  void (*by_cta)(RouteParams);
  void (*by_warp)(RouteParams);
};

template <Scoring kScoring>
constexpr Kernels kKernels{route::by_cta::kernel<kScoring>, route::by_warp::kernel<kScoring>};

Kernels kernels_for(const RouteProblem& problem) {
  if (problem.scoring == NG_SIGMOID) return kKernels<Scoring::kSigmoid>;
  if (problem.scoring == NG_SQRT_SOFTPLUS) return kKernels<Scoring::kSqrtSoftplus>;
  return problem.ranks_logits() && problem.renormalize ? kKernels<Scoring::kLogit>
                                                       : kKernels<Scoring::kSoftmax>;
}

RouteParams params_for(const RouteProblem& problem) {
  const LayerRouting& layers = problem.layers;
  const auto experts = static_cast<int>(problem.logits.cols);
  return {.tokens = problem.logits.rows,
          .part_bytes = problem.logits.group_stride * 4,
          .experts = experts,
          .top_k = problem.top_k,
          .parts = static_cast<int>(problem.logits.groups),
          .gate_parts = static_cast<int>(layers.gate_logits.groups),
          .logits = Table::of(problem.logits),
          .logit_bias = Table::of(problem.logit_bias),
          .bias = Table::of(problem.bias),
          .weights = Table::of(problem.weights),
          .ids = Table::of(problem.ids),
          .scale = problem.scale,
          .renormalize = problem.renormalize,
          .ranks_logits = problem.ranks_logits(),
          .by_group_best = problem.groups == experts || problem.group_scoring == NG_GROUP_MAX,
          .groups = problem.groups,
          .top_groups = problem.top_groups,
          .group_size = Divisor::of(experts / problem.groups),
          .layer_weights = layers.weights,
          .layer_ids = layers.ids,
          .local_experts = layers.experts,
          .shared_id = layers.shared_id,
          .expert_map = Table::of(layers.expert_map),
          .gate_logits = Table::of(layers.gate_logits),
          .padding = Table::of(layers.padding),
          .gate_part_bytes = layers.gate_logits.group_stride * 4};
}

}  // namespace

void load_route_kernels() {
  for (const Kernels& kernels : {kKernels<Scoring::kLogit>, kKernels<Scoring::kSoftmax>,
                                 kKernels<Scoring::kSigmoid>, kKernels<Scoring::kSqrtSoftplus>}) {
    load_kernel(kernels.by_cta, route::by_cta::shared_bytes(kMaxExperts));
    load_kernel(kernels.by_warp, route::by_warp::shared_bytes(kMaxExperts));
  }
}

void run(const RouteProblem& problem, const Placement& placement, void* /*workspace*/) {
  // Up to so many warps on an SM, a CTA for each token is faster. It gains most where scoring is dear.
  const int warps_on_sm = problem.ranks_logits() ? 10 : 40;
  const RouteParams params = params_for(problem);
  if (params.tokens == 0) return;
  const int padded = round_up(params.experts, kLanes);
  const int threads = padded + kLanes;
  if (threads <= route::by_cta::kMostThreads &&
      params.tokens * (threads / kLanes) <= warps_on_sm * placement.sms) {
    Grid grid = limited_grid(params.tokens, threads, placement.max_ctas());
    grid.shared_bytes = route::by_cta::shared_bytes(padded);
    return launch(kernels_for(problem).by_cta, grid, placement.stream, params);
  }
  using route::by_warp::kWarps;
  Grid grid = limited_grid(std::min<int64_t>(ceil_div(params.tokens, kWarps), 1 << 16), kWarps * kLanes,
                           placement.max_ctas());
  grid.shared_bytes = route::by_warp::shared_bytes(padded);
  launch(kernels_for(problem).by_warp, grid, placement.stream, params);
}

}  // namespace ng::gpu
