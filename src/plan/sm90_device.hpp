// What a Hopper plan needs to know of the GPU.
#pragma once

#include <algorithm>
#include <array>

#include "core/problem.hpp"

namespace ng::sm90 {

// A cluster needs room in one GPC, while another stream may hold most SMs.
inline constexpr int kMaxCluster = 4;

struct Device {
  int sms = 0;
  int shared_bytes = 0;  // that one CTA may have
  int l2_bytes = 0;
  std::array<int, kMaxCluster + 1> clusters{};  // of each size, that run at once with one CTA on an SM

  [[nodiscard]] int ctas_for(const Options& options) const { return options.sms_of(sms); }

  // For a plan that is not forced. Under max_sms it starts even if a rival holds all the other SMs.
  [[nodiscard]] int largest_cluster(const Options& options) const {
    constexpr int kMostGpcs = 16;  // there are 8, and a few TPCs that stand apart
    const int in_use = ctas_for(options);
    return in_use == sms ? kMaxCluster : std::min(1 + in_use / kMostGpcs, kMaxCluster);
  }
};

}  // namespace ng::sm90
