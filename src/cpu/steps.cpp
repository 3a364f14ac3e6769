#include "cpu/steps.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

using TileValues = std::array<float, size_t{kTaskRows} * kTaskCols>;

void quantize_group(std::span<float> values, const float* static_scale) {
  round_to_e4m3(values,
                static_scale != nullptr ? *static_scale : scale_for(largest_magnitude(values), NG_E4M3));
}

}  // namespace

void load_row(const View& source, int64_t group, int64_t row, const InputScaling& scaling, float* values) {
  const bool quantized = source.scales.data != nullptr;
  const int64_t own_width = scaling.per_group ? kScaleBlock : source.cols;
  const int64_t width = quantized ? source.scales.block_cols : own_width;
  for (int64_t col = 0; col < source.cols; col += width) {
    const std::span<float> block(values + col, std::min(width, source.cols - col));
    load_floats(address_of(source, group, row, col), source.dtype, block);
    if (quantized) {
      scale_floats(block, scale_of(source, group, row, col));
    } else {
      quantize_group(block, scaling.static_scale);
    }
  }
}

void load_rows(const View& source, const Runs& runs, const InputScaling& scaling, int max_threads,
               float* values) {
  const int threads = threads_for(static_cast<double>(runs.rows() * source.cols), max_threads);
  parallel_for(threads, runs.rows(), [&](int64_t row) {
    const Origin origin = runs.origin_of(row);
    load_row(source, origin.group, origin.row, scaling, values + row * source.cols);
  });
}

GemmTask task_of(const Tile& tile, const float* input, const View& weights, float* out, int64_t out_stride) {
  return {.input = input + tile.first_row * weights.cols,
          .rows = tile.rows,
          .weights = &weights,
          .group = tile.origin.group,
          .first_row = tile.first_col,
          .cols = tile.cols,
          .out = out,
          .out_stride = out_stride};
}

void compute_hidden(Kernel kernel, const Experts& experts, const Tile& tile, const float* tokens,
                    const int32_t* token_of_row, float* hidden) {
  const int64_t intermediate = experts.intermediate();
  float* gate = hidden + tile.first_row * intermediate + tile.first_col;
  GemmTask task = task_of(tile, tokens, experts.gate_up, gate, intermediate);
  if (token_of_row != nullptr) {
    task.input = tokens;
    task.input_rows = token_of_row + tile.first_row;
  }
  kernel(task);

  alignas(64) TileValues up;
  task.first_row += intermediate;
  task.out = up.data();
  task.out_stride = kTaskCols;
  kernel(task);

  for (int64_t row = 0; row < tile.rows; ++row) {
    const std::span<float> values(gate + row * intermediate, tile.cols);
    activate_and_multiply(values, &up[row * kTaskCols], experts.activation);
    quantize_group(values, experts.hidden_scale);
  }
}

void compute_output(Kernel kernel, const Tile& tile, const float* input, const View& weights,
                    const View& bias, const View& out) {
  alignas(64) TileValues sums;
  kernel(task_of(tile, input, weights, sums.data(), kTaskCols));

  alignas(64) std::array<float, kTaskCols> addend;
  if (bias.present()) {
    for (int col = 0; col < tile.cols; ++col) addend[col] = float_at(bias, 0, tile.first_col + col);
  }
  for (int64_t row = 0; row < tile.rows; ++row) {
    const std::span<float> values(&sums[row * kTaskCols], tile.cols);
    if (bias.present()) add_scaled(values, addend.data(), 1.0F);
    store_floats(values, out.dtype,
                 address_of(out, tile.origin.group, tile.origin.row + row, tile.first_col));
  }
}

}  // namespace ng::cpu
