#include "cpu/operations.hpp"
#include "cpu/quantizer.hpp"

namespace ng::cpu {

void quantize(const QuantizeProblem& problem) {
  const auto source = [&x = problem.x](int64_t group, int64_t row, int64_t col, std::span<float> values) {
    load_floats(address_of(x, group, row, col), x.format, values);
  };
  Quantizer(problem, source).run();
}

}  // namespace ng::cpu
