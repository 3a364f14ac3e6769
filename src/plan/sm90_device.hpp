// What a Hopper plan needs to know of the GPU.
#pragma once

#include <algorithm>

#include "core/problem.hpp"

namespace ng::sm90 {

struct Device {
  int sms = 0;
  int shared_bytes = 0;  // that one block may have
  int l2_bytes = 0;

  [[nodiscard]] int blocks_for(const Options& options) const {
    return options.max_sms > 0 ? std::min(options.max_sms, sms) : sms;
  }
};

}  // namespace ng::sm90
