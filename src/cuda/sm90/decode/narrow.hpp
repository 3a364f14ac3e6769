// The compiled kernels of narrow tiles.
#pragma once

#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/decode/params.hpp"
#include "plan/sm90_kernels.hpp"

namespace ng::sm90 {

inline constexpr int kNoTrigger =
    -1;  // as a pdl_trigger: the next kernel starts when this one's CTAs have ended

// The up kernel has further warps, which only help to quantise its tokens.
inline constexpr int kHelperWarps = 8;
constexpr int narrow_threads(bool up) { return kCtaThreads + (up ? kHelperWarps * 32 : 0); }

// Each pair kernel has one of these for the same half of a layer.
const void* narrow_function_of(const Kernel& pair_kernel);

void load_narrow_kernels(int shared_bytes);
void launch_narrow_combine(const DecodeParams& params, const gpu::Placement& placement);

}  // namespace ng::sm90
