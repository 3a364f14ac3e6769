// Which back end serves a GPU, and how its calls start.
#pragma once

#include <string_view>

#include "core/error.hpp"

namespace ng::plan {

inline constexpr int kAdaSharedBytes = 99 << 10;  // that one CTA may have; no GPU with FP8 has less

enum class GpuKind { kHopper, kPortable };

// `capability` is 10 x major + minor, and `setting` the value of NARROWGAUGE_BACKEND.
inline GpuKind gpu_kind(std::string_view name, int capability, std::string_view setting) {
  require(setting.empty() || setting == "auto" || setting == "portable", "NARROWGAUGE_BACKEND is \"", setting,
          "\"; it must be auto or portable");
  if (capability < 89) {
    fail(NG_UNSUPPORTED_DEVICE, name, " has compute capability ", capability / 10, '.', capability % 10,
         " and no FP8 tensor cores; narrowgauge needs 8.9 (Ada) or later");
  }
  return capability == 90 && setting != "portable" ? GpuKind::kHopper : GpuKind::kPortable;
}

// `setting` is the value of NARROWGAUGE_EARLY_START.
inline bool calls_start_early(std::string_view setting) {
  require(setting.empty() || setting == "0" || setting == "1", "NARROWGAUGE_EARLY_START is \"", setting,
          "\"; it must be 0 or 1");
  return setting != "0";
}

}  // namespace ng::plan
