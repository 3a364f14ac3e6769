// What a Hopper plan needs to know of the GPU.
#pragma once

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
};

}  // namespace ng::sm90
