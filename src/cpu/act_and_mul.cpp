#include "cpu/operations.hpp"
#include "cpu/quantizer.hpp"

namespace ng::cpu {

void act_and_mul(const ActivationProblem& problem) {
  const View& gate_up = problem.gate_up;
  const View& out = problem.out;
  const auto source = [&](int64_t group, int64_t row, int64_t col, std::span<float> values) {
    alignas(64) std::array<float, kPieceValues> up;
    load_floats(address_of(gate_up, group, row, col), gate_up.format, values);
    load_floats(address_of(gate_up, group, row, out.cols + col), gate_up.format, {up.data(), values.size()});
    activate_and_multiply(values, up.data(), problem.activation, problem.limit);
  };
  if (out.format == NG_E4M3) {
    const QuantizeProblem quantizing{.x = {}, .out = out, .counts = problem.counts, .pow2 = problem.pow2};
    return Quantizer(quantizing, source).run();
  }
  for_each_live_row(out, problem.counts, [&](int64_t group, int64_t row) {
    visit_pieces(source, group, row, 0, out.cols, [&](std::span<const float> values, int64_t col) {
      store_floats(values, out.format, address_of(out, group, row, col));
    });
  });
}

}  // namespace ng::cpu
