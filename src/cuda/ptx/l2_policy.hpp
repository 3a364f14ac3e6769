// What createpolicy.fractional returns for a fraction of 1. As constants they cost no registers.
#pragma once

#include <cstdint>

namespace ng::ptx {

enum class L2Policy : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
  kEvictLast = 0x14F0000000000000,
};

}  // namespace ng::ptx
