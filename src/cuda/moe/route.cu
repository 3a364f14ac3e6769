// Launching one of the two route kernels.
#include "cuda/moe/route.hpp"

#include "cuda/moe/route_by_cta.cuh"
#include "cuda/moe/route_by_warp.cuh"

namespace ng::gpu {

void load_route_kernels() {
  load_kernel(route::by_cta::kernel, route::by_cta::shared_bytes(kMaxExperts));
  load_kernel(route::by_warp::kernel, route::by_warp::shared_bytes(kMaxExperts));
}

void run(const RouteProblem& problem, const Placement& placement, void* /*workspace*/) {
  constexpr int kWarpsOnSm = 56;  // about what runs at once
  const int64_t tokens = problem.logits.rows;
  if (tokens == 0) return;
  const auto experts = static_cast<int>(problem.logits.cols);
  const int padded = round_up(experts, kLanes);
  const route::RouteParams params{
      problem, Divisor::of(experts / problem.groups),
      static_cast<int>(std::bit_width(static_cast<unsigned>(padded / kLanes - 1)))};
  if (tokens * (padded / kLanes) <= kWarpsOnSm * placement.sms) {
    Grid grid = limited_grid(tokens, padded, placement.max_ctas());
    grid.shared_bytes = route::by_cta::shared_bytes(padded);
    return launch(route::by_cta::kernel, grid, placement.stream, params);
  }
  using route::by_warp::kWarps;
  Grid grid = limited_grid(std::min<int64_t>(ceil_div(tokens, kWarps), 1 << 16), kWarps * kLanes,
                           placement.max_ctas());
  grid.shared_bytes = route::by_warp::shared_bytes(padded);
  launch(route::by_warp::kernel, grid, placement.stream, params);
}

}  // namespace ng::gpu
