// How a GPU multiplies a block's tokens by its router.
#pragma once

#include <array>

#include "core/routing.hpp"

namespace ng::plan {

inline constexpr int kRouterWarps = 8;
inline constexpr int kRouterStepK = 32;

// A warp multiplies 16 steps_m tokens by 8 steps_n experts. A CTA's warps share out either K, or a larger
// tile.
struct RouterTile {
  int steps_m, steps_n;
  int warps_m, warps_n;

  [[nodiscard]] constexpr int warps_k() const { return kRouterWarps / (warps_m * warps_n); }
  [[nodiscard]] constexpr int tile_m() const { return 16 * steps_m * warps_m; }
  [[nodiscard]] constexpr int tile_n() const { return 8 * steps_n * warps_n; }
  [[nodiscard]] int64_t count(const RouterProblem& problem) const {
    return ceil_div(problem.x.rows, tile_m()) * ceil_div(problem.columns(), tile_n());
  }
};

// Those that share out K in one way give the same bits.
inline constexpr std::array<RouterTile, 4> kRouterTiles{
    {{1, 1, 1, 1}, {2, 2, 1, 1}, {4, 4, 1, 1}, {4, 4, 2, 4}}};

struct RouterPlan {
  size_t tile = 0;  // in kRouterTiles
  int parts = 1;    // CTAs that share a tile's K
};

// The largest tile that still gives nearly every SM a part.
inline RouterPlan choose_router_plan(const RouterProblem& problem, const Options& options, int device_sms) {
  const int sms = options.sms_of(device_sms);
  const auto most_parts = static_cast<int>(
      options.batch_invariant
          ? 1
          : std::clamp<int64_t>(problem.x.cols / (2 * kRouterWarps * kRouterStepK), 1, kMaxLogitParts));
  RouterPlan plan;
  for (size_t larger = 1; larger < kRouterTiles.size(); ++larger) {
    const RouterTile& tile = kRouterTiles.at(larger);
    if (options.batch_invariant && tile.warps_k() != kRouterWarps) break;
    if (problem.x.rows > tile.tile_m() / 2 && 4 * tile.count(problem) * most_parts >= 3 * sms)
      plan.tile = larger;
  }
  const int64_t tiles = std::max<int64_t>(kRouterTiles.at(plan.tile).count(problem), 1);
  plan.parts = static_cast<int>(std::clamp<int64_t>(sms / tiles, 1, most_parts));
  return plan;
}

}  // namespace ng::plan
