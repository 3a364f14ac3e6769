#include "plan/activations.hpp"

namespace ng::plan {
namespace {

constexpr int kAlignment = 256;
constexpr int kLongRow = 16384;

int64_t data_bytes(const View& rows) { return rows.groups * rows.rows * round_up(rows.cols, kScaleBlock); }

// Kernels read group scales four at a time.
int64_t row_scales(const View& rows, const InputScaling& scaling) {
  if (scaling.static_scale.present()) return 0;
  return scaling.per_group ? round_up(ceil_div(rows.cols, kScaleBlock), 4) : 1;
}

Scales static_scales(const View& rows, StaticScale scale) {
  // Nothing writes through a static scale.
  return {.data = const_cast<float*>(scale.data),
          .group_stride = scale.stride,
          .block_rows = std::max<int64_t>(rows.rows, 1),
          .block_cols = rows.cols};
}

}  // namespace

View quantized_view(const View& rows, const InputScaling& scaling, void* memory) {
  View view = rows;
  view.dtype = NG_E4M3;
  view.data = memory;
  view.row_stride = round_up(rows.cols, kScaleBlock);
  view.group_stride = rows.rows * view.row_stride;
  const int64_t scales = row_scales(rows, scaling);
  view.scales = scales == 0 ? static_scales(rows, scaling.static_scale)
                            : Scales{.group_stride = rows.rows * scales,
                                     .row_stride = scales,
                                     .col_stride = scales > 1 ? 1 : 0,
                                     .block_cols = scaling.per_group ? kScaleBlock : rows.cols};
  if (scales > 0 && memory != nullptr) view.scales.data = static_cast<uint8_t*>(memory) + data_bytes(rows);
  return view;
}

size_t padded_bytes(const View& rows) { return round_up(data_bytes(rows), kAlignment); }

size_t quantized_bytes(const View& rows, const InputScaling& scaling) {
  return round_up(data_bytes(rows) + rows.groups * rows.rows * row_scales(rows, scaling) * 4, kAlignment);
}

size_t quantizer_bytes(const View& rows, const InputScaling& scaling) {
  if (row_scales(rows, scaling) != 1 || rows.cols <= kLongRow) return 0;
  return round_up(rows.groups * rows.rows * ceil_div(rows.cols, kLongRow) * 4, kAlignment);
}

size_t input_bytes(const View& rows, const InputScaling& scaling) {
  return rows.dtype == NG_E4M3 || scaling.weight_only
             ? 0
             : quantized_bytes(rows, scaling) + quantizer_bytes(rows, scaling);
}

View grouped_rows(int64_t groups, int64_t rows, int64_t cols, void* memory) {
  View view;
  view.groups = groups;
  view.rows = rows;
  view.cols = cols;
  return quantized_view(view, {}, memory);
}

GemmProblem as_quantized(GemmProblem problem) {
  if (problem.a.dtype != NG_E4M3 && !problem.weight_only())
    problem.a = quantized_view(problem.a, problem.a_scaling, nullptr);
  return problem;
}

View hidden_rows(const Experts& experts, int64_t groups, int64_t rows, void* memory) {
  const int64_t cols = experts.intermediate();
  if (experts.weight_only()) return {memory, NG_BFLOAT16, groups, rows, cols, rows * cols, cols};
  return grouped_rows(groups, rows, cols, memory);
}

size_t hidden_bytes(const View& hidden) {
  if (hidden.dtype == NG_E4M3) return quantized_bytes(hidden, {});
  return round_up(bytes_of(hidden.dtype, hidden.groups * hidden.group_stride), kAlignment);
}

View hidden_view(const MaskedMoeProblem& layer, void* hidden) {
  return hidden_rows(layer, layer.x.groups, layer.x.rows, hidden);
}

GemmProblem before_add(GemmProblem problem, void* memory) {
  problem.add = {};
  problem.out.data = memory;
  problem.out.row_stride = round_up(problem.out.cols, 16);
  return problem;
}

size_t before_add_bytes(const GemmProblem& problem) {
  const View out = before_add(problem, nullptr).out;
  return round_up(bytes_of(out.dtype, out.rows * out.row_stride), kAlignment);
}

GemmProblem up_gemm(const MaskedMoeProblem& layer) {
  GemmProblem gemm;
  gemm.a = layer.x;
  gemm.b = layer.gate_up;
  gemm.bias = layer.gate_up_bias;
  gemm.grouping = Grouping::kCounts;
  gemm.groups = layer.counts;
  gemm.a_scaling = layer.token_scaling;
  gemm.options = layer.options;
  return gemm;
}

GemmProblem down_gemm(const MaskedMoeProblem& layer, void* hidden) {
  GemmProblem gemm = up_gemm(layer);
  gemm.a = hidden_view(layer, hidden);
  if (layer.hidden_scale.present()) gemm.a.scales = static_scales(gemm.a, layer.hidden_scale);
  gemm.b = layer.down;
  gemm.bias = layer.down_bias;
  gemm.out = layer.out;
  return gemm;
}

}  // namespace ng::plan
