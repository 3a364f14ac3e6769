// The quantiser and the gated activation on the CPU. One sweep finds the scales, and a second encodes.
#include <algorithm>
#include <array>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

constexpr int64_t kPieceValues = 2048;  // how many a source is asked for at most

// Calls visit(values, col) on the pieces of a row from `begin` to `end`. source(group, row, col, values)
// fills each.
template <class Source, class Visit>
void visit_pieces(const Source& source, int64_t group, int64_t row, int64_t begin, int64_t end,
                  const Visit& visit) {
  alignas(64) std::array<float, kPieceValues> buffer;
  for (int64_t col = begin; col < end; col += kPieceValues) {
    const std::span<float> values(buffer.data(), std::min(kPieceValues, end - col));
    source(group, row, col, values);
    visit(values, col);
  }
}

// Calls task(group, row), in parallel, on the live rows of `view`.
template <class Task>
void for_each_live_row(const View& view, const View& counts, const Task& task) {
  if (!view.present()) return;
  const int64_t rows = view.groups * view.rows;
  parallel_for(threads_for(static_cast<double>(rows * view.cols)), rows, [&](int64_t index) {
    const int64_t group = index / view.rows;
    const int64_t row = index % view.rows;
    if (row < live_rows(counts, group, view.rows)) task(group, row);
  });
}

// Takes its values from `source`, and not from the problem's x.
template <class Source>
class Quantizer {
 public:
  Quantizer(const QuantizeProblem& problem, const Source& source)
      : problem_(problem), out_(problem.out), scales_(problem.out.scales), source_(source) {}

  void run() const {
    // A scale that belongs to one row is found in the second sweep, while the row is in cache.
    const bool scales_per_row = !problem_.static_scale && scales_.block_rows == 1;
    if (!problem_.static_scale && !scales_per_row) find_all_scales();
    for_each_live_row(out_, problem_.counts, [&](int64_t group, int64_t row) {
      for (int64_t col = 0; col < out_.cols; col += scales_.block_cols) {
        encode_block_row(group, row, col, scales_per_row);
      }
    });
  }

 private:
  static float round_up_to_power_of_two(float value) {
    constexpr uint32_t kMantissaBits = 0x007FFFFFU;
    return is_nan(value) ? value : float_of((bits_of(value) + kMantissaBits) & ~kMantissaBits);
  }

  [[nodiscard]] float scale_from(float amax) const {
    amax = at_least(amax, problem_.amax_floor);
    if (problem_.amax_limit > 0.0F) amax = at_most(amax, problem_.amax_limit);
    if (scales_.dtype == NG_E8M0) return mxfp4_scale_for(amax);
    const float scale = scale_for(amax, out_.dtype);
    return problem_.pow2 ? round_up_to_power_of_two(scale) : scale;
  }

  template <class Visit>
  void visit_block_row(int64_t group, int64_t row, int64_t first_col, const Visit& visit) const {
    visit_pieces(source_, group, row, first_col, std::min(first_col + scales_.block_cols, out_.cols), visit);
  }

  void find_scale(int64_t group, int64_t first_row, int64_t first_col) const {
    const int64_t end_row =
        std::min(first_row + scales_.block_rows, live_rows(problem_.counts, group, out_.rows));
    float amax = 0.0F;
    for (int64_t row = first_row; row < end_row; ++row) {
      visit_block_row(group, row, first_col, [&](std::span<const float> values, int64_t /*col*/) {
        amax = largest_magnitude(values, amax);
      });
    }
    set_scale(out_, group, first_row, first_col, scale_from(amax));
  }

  void find_all_scales() const {
    const int64_t elements = out_.groups * out_.rows * out_.cols;
    const int64_t down = ceil_div(out_.rows, scales_.block_rows);
    const int64_t across = ceil_div(out_.cols, scales_.block_cols);
    parallel_for(threads_for(static_cast<double>(elements)), out_.groups * down * across, [&](int64_t block) {
      find_scale(block / across / down, block / across % down * scales_.block_rows,
                 block % across * scales_.block_cols);
    });
  }

  void encode_block_row(int64_t group, int64_t row, int64_t first_col, bool with_scale) const {
    const bool one_piece = scales_.block_cols <= kPieceValues;  // then the source is read only once
    if (with_scale && !one_piece) find_scale(group, row, first_col);
    visit_block_row(group, row, first_col, [&](std::span<const float> values, int64_t col) {
      if (with_scale && one_piece) set_scale(out_, group, row, col, scale_from(largest_magnitude(values)));
      const float scale = scale_of(out_, group, row, col);
      // An e8m0 scale may be below the floor of the others.
      const float inverse = scales_.dtype == NG_E8M0 ? 1.0F / scale : inverse_of(scale);
      store_floats(values, out_.dtype, address_of(out_, group, row, col), inverse);
    });
  }

  const QuantizeProblem& problem_;
  const View& out_;
  const Scales& scales_;
  const Source& source_;
};

}  // namespace

void run(const QuantizeProblem& problem) {
  const auto source = [&x = problem.x](int64_t group, int64_t row, int64_t col, std::span<float> values) {
    load_floats(address_of(x, group, row, col), x.dtype, values);
  };
  Quantizer(problem, source).run();
}

void run(const ActivationProblem& problem) {
  const View& gate_up = problem.gate_up;
  const View& out = problem.out;
  const auto source = [&](int64_t group, int64_t row, int64_t col, std::span<float> values) {
    alignas(64) std::array<float, kPieceValues> up;
    load_floats(address_of(gate_up, group, row, col), gate_up.dtype, values);
    load_floats(address_of(gate_up, group, row, out.cols + col), gate_up.dtype, {up.data(), values.size()});
    activate_and_multiply(values, up.data(), problem.activation);
  };
  if (out.dtype != gate_up.dtype) {
    const QuantizeProblem quantizing{.x = {}, .out = out, .counts = problem.counts, .pow2 = problem.pow2};
    return Quantizer(quantizing, source).run();
  }
  for_each_live_row(out, problem.counts, [&](int64_t group, int64_t row) {
    visit_pieces(source, group, row, 0, out.cols, [&](std::span<const float> values, int64_t col) {
      store_floats(values, out.dtype, address_of(out, group, row, col));
    });
  });
}

}  // namespace ng::cpu
