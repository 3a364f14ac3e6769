// A block's logits on the CPU.
#include <array>
#include <numeric>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

constexpr int kChunk = 256, kLanes = 16, kTaskTokens = 8, kTaskColumns = 32;

// Lane by lane, which vectorises and leaves the bits independent of the instruction set.
float dot(const float* a, const float* b, size_t count) {
  std::array<float, kLanes> sums{};
  for (size_t k = 0; k < count; k += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += a[k + lane] * b[k + lane];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void multiply_tile(const RouterProblem& problem, int64_t first_token, int first_column) {
  const auto tokens = static_cast<int>(std::min<int64_t>(kTaskTokens, problem.x.rows - first_token));
  const int end_column = std::min(first_column + kTaskColumns, problem.columns());
  std::array<std::array<float, kChunk>, kTaskTokens> x;
  std::array<float, kChunk> weights;
  for (int64_t k = 0; k < problem.x.cols; k += kChunk) {
    const auto depth = static_cast<size_t>(std::min<int64_t>(kChunk, problem.x.cols - k));
    for (int token = 0; token < tokens; ++token)
      load_floats(address_of(problem.x, 0, first_token + token, k), problem.x.dtype,
                  {x[token].data(), depth});
    for (int column = first_column; column < end_column; ++column) {
      const bool is_gate = column == problem.weight_rows();
      const View& source = is_gate ? problem.gate : problem.weight;
      load_floats(address_of(source, 0, is_gate ? 0 : column, k), source.dtype, {weights.data(), depth});
      for (int token = 0; token < tokens; ++token) {
        float& logit = *address_of<float>(problem.logits, 0, first_token + token, column);
        logit = (k == 0 ? 0.0F : logit) + dot(x[token].data(), weights.data(), depth);
      }
    }
  }
}

}  // namespace

void run(const RouterProblem& problem, int max_threads) {
  const int across = ceil_div(problem.columns(), kTaskColumns);
  const double cycles = static_cast<double>(problem.x.rows * problem.x.cols) * problem.columns() / 2;
  parallel_for(
      threads_for(cycles, max_threads), ceil_div(problem.x.rows, kTaskTokens) * across, [&](int64_t tile) {
        multiply_tile(problem, tile / across * kTaskTokens, static_cast<int>(tile % across) * kTaskColumns);
      });
}

}  // namespace ng::cpu
