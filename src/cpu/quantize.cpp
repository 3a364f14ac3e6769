// The quantiser on the CPU: one sweep finds the scales, and a second encodes the rows.
#include <algorithm>
#include <array>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

constexpr int64_t kStep = 1024;  // values widened to FP32 at a time

float round_up_to_power_of_two(float value) {
  constexpr uint32_t kMantissaBits = 0x007FFFFFU;
  return is_nan(value) ? value : float_of((bits_of(value) + kMantissaBits) & ~kMantissaBits);
}

int64_t live_rows(const QuantizeProblem& problem, int64_t group) {
  if (!problem.counts.present()) return problem.x.rows;
  return std::clamp<int64_t>(index_at(problem.counts, 0, group), 0, problem.x.rows);
}

// Calls visit(values, column) on pieces of the part of a row that lies in the block starting at `first_col`.
template <class Visit>
void visit_block_row(const QuantizeProblem& problem, int64_t group, int64_t row, int64_t first_col,
                     const Visit& visit) {
  const int64_t end = std::min(first_col + problem.out.scales.block_cols, problem.x.cols);
  alignas(64) std::array<float, kStep> buffer;
  for (int64_t col = first_col; col < end; col += kStep) {
    const std::span<float> values(buffer.data(), std::min(kStep, end - col));
    load_floats(address_of(problem.x, group, row, col), problem.x.format, values);
    visit(values, col);
  }
}

void write_scale(const QuantizeProblem& problem, int64_t group, int64_t first_row, int64_t first_col) {
  const int64_t end_row = std::min(first_row + problem.out.scales.block_rows, live_rows(problem, group));
  float amax = 0.0F;
  for (int64_t row = first_row; row < end_row; ++row) {
    visit_block_row(problem, group, row, first_col, [&](std::span<const float> values, int64_t /*col*/) {
      amax = largest_magnitude(values, amax);
    });
  }
  const float scale = scale_for(problem.amax_limit > 0.0F ? at_most(amax, problem.amax_limit) : amax);
  scale_of(problem.out, group, first_row, first_col) = problem.pow2 ? round_up_to_power_of_two(scale) : scale;
}

void encode_block_row(const QuantizeProblem& problem, int64_t group, int64_t row, int64_t first_col) {
  const float scale = scale_of(problem.out, group, row, first_col);
  visit_block_row(problem, group, row, first_col, [&](std::span<const float> values, int64_t col) {
    quantize_floats(values, scale, address_of<uint8_t>(problem.out, group, row, col));
  });
}

}  // namespace

void quantize(const QuantizeProblem& problem) {
  const View& x = problem.x;
  const Scales& scales = problem.out.scales;
  const int64_t elements = x.groups * x.rows * x.cols;
  if (elements == 0) return;
  const int threads = threads_for(static_cast<double>(elements));

  // A scale that belongs to one row is found in the second sweep, while the row is in cache.
  const bool scales_per_row = !problem.static_scale && scales.block_rows == 1;
  if (!problem.static_scale && !scales_per_row) {
    const int64_t down = ceil_div(x.rows, scales.block_rows);
    const int64_t across = ceil_div(x.cols, scales.block_cols);
    parallel_for(threads, x.groups * down * across, [&](int64_t block) {
      write_scale(problem, block / across / down, block / across % down * scales.block_rows,
                  block % across * scales.block_cols);
    });
  }
  parallel_for(threads, x.groups * x.rows, [&](int64_t index) {
    const int64_t group = index / x.rows;
    const int64_t row = index % x.rows;
    if (row >= live_rows(problem, group)) return;
    for (int64_t col = 0; col < x.cols; col += scales.block_cols) {
      if (scales_per_row) write_scale(problem, group, row, col);
      encode_block_row(problem, group, row, col);
    }
  });
}

}  // namespace ng::cpu
