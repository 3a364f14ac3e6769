// What the quantiser's kernels are asked to do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.hpp"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {

inline constexpr int kVectorWidth = 8;  // elements

// Where values come from. A gated value is made from an element and the one `up_offset` further on.
struct Source {
  const void* data;
  ng_format dtype;
  Activation activation{};
  int64_t up_offset = 0;  // 0: not gated
};

struct ScaleRule {
  float amax_floor;
  float amax_limit;  // infinite where there is none
  bool pow2;
};

// x has out's shape: of a gated source, it is the gate's half. Only a gated job may have a float `out`.
struct Job {
  View x, out, counts;
  Source source;
  ScaleRule rule;
  bool static_scale = false;
  int sms = 0;
  int max_ctas = 0;  // 0: any number

  [[nodiscard]] bool gated() const { return source.up_offset != 0; }

  // Whether every row of x and out is made of aligned vectors.
  [[nodiscard]] bool vectorised() const {
    const auto aligned = [](const View& view) {
      const auto bytes = static_cast<uintptr_t>(std::min<int64_t>(bytes_of(view.dtype, kVectorWidth), 16));
      return reinterpret_cast<uintptr_t>(view.data) % bytes == 0 && view.cols % kVectorWidth == 0 &&
             view.row_stride % kVectorWidth == 0 && view.group_stride % kVectorWidth == 0;
    };
    return aligned(x) && aligned(out) && (out.dtype != NG_E4M3 || out.scales.block_cols % kVectorWidth == 0);
  }

  [[nodiscard]] Grid grid(int64_t ctas, int threads) const { return limited_grid(ctas, threads, max_ctas); }
};

// The lean kernel, for jobs in which no row needs another. It takes every int4 and float output.
void load_segment_kernels();
bool segments_can_run(const Job& job);
void run_segments(const Job& job, const Context& context);

// For one dynamic scale over a large plain tensor. They share the general kernel's workspace.
void load_whole_kernels();
bool whole_can_run(const Job& job);
void run_whole(const Job& job, const Context& context);

// The general kernel, for e4m3 output.
void load_block_kernels();
size_t blocks_workspace(const Job& job);
void run_blocks(const Job& job, const Context& context);

}  // namespace ng::gpu
