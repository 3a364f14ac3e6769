#include "cpu/steps.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

using TileValues = std::array<float, size_t{kTaskRows} * kTaskCols>;

void quantize_group(std::span<float> values, const float* static_scale, float weight = 1.0F) {
  if (static_scale == nullptr)
    return round_to_e4m3(values, scale_for(largest_magnitude(values), NG_E4M3), weight);
  if (weight != 1.0F) scale_floats(values, weight);
  round_to_e4m3(values, *static_scale);
}

GemmTask task_of(const Tile& tile, const float* input, const Weights& weights, float* out,
                 int64_t out_stride) {
  return {.input = input + tile.first_row * weights.cols,
          .rows = tile.rows,
          .weights = &weights,
          .group = tile.origin.group,
          .first_row = tile.first_col,
          .cols = tile.cols,
          .out = out,
          .out_stride = out_stride};
}

void run_with_bias(Kernel kernel, const GemmTask& task, const View& bias) {
  kernel(task);
  if (!bias.present()) return;
  alignas(64) std::array<float, kTaskCols> addend;
  for (int col = 0; col < task.cols; ++col) addend[col] = float_at(bias, task.group, task.first_row + col);
  for (int64_t row = 0; row < task.rows; ++row) {
    add_scaled(std::span(task.out + row * task.out_stride, task.cols), addend.data(), 1.0F);
  }
}

// The two halves hold one run of alternating values. The even ones go to the first, and the odd to the
// second.
void deinterleave(std::span<float> first, float* second) {
  std::array<float, size_t{2} * kTaskCols> run;
  std::copy_n(second, first.size(), std::ranges::copy(first, run.begin()).out);
  for (size_t i = 0; i < first.size(); ++i) {
    first[i] = run[2 * i];
    second[i] = run[2 * i + 1];
  }
}

}  // namespace

void load_row(const View& source, Origin origin, const InputScaling& scaling, float* values, float weight) {
  const bool quantized = source.scales.data != nullptr;
  const int64_t own_width = scaling.per_group ? kScaleBlock : source.cols;
  const int64_t width = quantized ? source.scales.block_cols : own_width;
  for (int64_t col = 0; col < source.cols; col += width) {
    const std::span<float> block(values + col, std::min(width, source.cols - col));
    load_floats(address_of(source, origin.group, origin.row, col), source.dtype, block);
    if (quantized) {
      scale_floats(block, scale_of(source, origin.group, origin.row, col) * weight);
    } else if (scaling.weight_only) {
      scale_floats(block, weight);
    } else {
      quantize_group(block, scaling.static_scale.of(origin.group), weight);
    }
  }
}

void load_rows(const View& source, const Runs& runs, const InputScaling& scaling, int max_threads,
               float* values) {
  const int threads = threads_for(static_cast<double>(runs.rows() * source.cols), max_threads);
  parallel_for(threads, runs.rows(), [&](int64_t row) {
    load_row(source, runs.origin_of(row), scaling, values + row * source.cols);
  });
}

void compute_sums(Kernel kernel, const Tile& tile, const float* input, const Weights& weights,
                  const View& bias, float* sums, int64_t sums_stride) {
  run_with_bias(kernel, task_of(tile, input, weights, sums, sums_stride), bias);
}

void compute_hidden(Kernel kernel, const Experts& experts, const Tile& tile, const float* tokens,
                    const int32_t* token_of_row, float* hidden) {
  const int64_t intermediate = experts.intermediate();
  float* gate = hidden + tile.first_row * intermediate + tile.first_col;
  GemmTask task = task_of(tile, tokens, experts.gate_up, gate, intermediate);
  task.first_row *= experts.channel_step();
  if (token_of_row != nullptr) {
    task.input = tokens;
    task.input_rows = token_of_row + tile.first_row;
  }
  run_with_bias(kernel, task, experts.gate_up_bias);

  alignas(64) TileValues up;
  if (experts.activation.gated) {
    // The kernel takes consecutive rows, so interleaved ones are parted afterwards.
    task.first_row += experts.interleaved ? tile.cols : intermediate;
    task.out = up.data();
    task.out_stride = kTaskCols;
    run_with_bias(kernel, task, experts.gate_up_bias);
  }

  for (int64_t row = 0; row < tile.rows; ++row) {
    const std::span<float> values(gate + row * intermediate, tile.cols);
    if (experts.interleaved) deinterleave(values, &up[row * kTaskCols]);
    activate_and_multiply(values, &up[row * kTaskCols], experts.activation);
    if (!experts.weight_only()) quantize_group(values, experts.hidden_scale.of(tile.origin.group));
  }
}

void compute_output(Kernel kernel, const Tile& tile, const float* input, const Weights& weights,
                    const View& bias, const View& out, const View& add) {
  alignas(64) TileValues sums;
  compute_sums(kernel, tile, input, weights, bias, sums.data(), kTaskCols);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int col = 0; add.present() && col < tile.cols; ++col)
      sums[row * kTaskCols + col] += float_at(add, tile.origin.row + row, tile.first_col + col);
    store_floats(std::span(&sums[row * kTaskCols], tile.cols), out.dtype,
                 address_of(out, tile.origin.group, tile.origin.row + row, tile.first_col));
  }
}

}  // namespace ng::cpu
