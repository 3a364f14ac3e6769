// The kernel that some GEMMs need before their own.
#pragma once

#include "cuda/runtime/launch.hpp"

namespace ng::sm90 {

struct Prelude {
  int* tickets = nullptr;  // two counters to zero, or null
  // Optional: the live rows of `tokens` go to `reordered` in fragment order, padded to whole K tiles. The two
  // may be the same.
  View tokens, counts, reordered;
};

void load_prelude_kernels();
void launch_prelude(const Prelude& prelude, const gpu::Placement& placement);

}  // namespace ng::sm90
