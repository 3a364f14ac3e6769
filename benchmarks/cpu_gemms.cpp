// Times ng_gemm from bf16 on one CPU thread, in each instruction set, and prints a Markdown table.
// A figure is the best of several calls in thread CPU time, so other work on the machine disturbs it little.
#include <narrowgauge.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <random>
#include <vector>

namespace {

struct Shape {
  int64_t m, n, k;
};

struct Scheme {
  const char* name;
  ng_format dtype;
  int64_t block_rows, block_cols;
};

constexpr std::array kShapes{Shape{1, 1536, 576}, Shape{1, 4096, 4096}, Shape{512, 1536, 576},
                             Shape{512, 576, 1536}};
constexpr std::array kSchemes{Scheme{"FP8, 128 x 128", NG_E4M3, 128, 128},
                              Scheme{"int4, 1 x 64", NG_INT4, 1, 64}};
constexpr std::array kPlans{"cpu avx512", "cpu avx2", "cpu portable"};

void check(ng_status status) {
  if (status == NG_OK) return;
  std::fprintf(stderr, "narrowgauge: %s\n", ng_last_error());
  std::exit(EXIT_FAILURE);
}

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

ng_tensor matrix(void* data, ng_format dtype, int64_t rows, int64_t cols) {
  return {sizeof(ng_tensor), data, dtype, 2, {rows, cols}, {cols, 1}};
}

// The processor may lack a plan's instructions: then the answer is 0.
double best_seconds(ng_gemm_args args, const char* plan) {
  const ng_options options{.size = sizeof(options), .max_sms = 1, .plan = plan};
  args.options = &options;
  ng_context context{.size = sizeof(context), .device = NG_CPU};
  if (ng_gemm_workspace(&args, NG_CPU, &context.workspace_bytes) != NG_OK) return 0;
  std::vector<char> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  double best = 1e9;
  for (const double deadline = thread_seconds() + 0.3; thread_seconds() < deadline;) {
    const double start = thread_seconds();
    check(ng_gemm(&args, &context));
    best = std::min(best, thread_seconds() - start);
  }
  return best;
}

void print_row(const Shape& shape, const Scheme& scheme) {
  std::mt19937 random(0);
  std::vector<uint16_t> tokens(shape.m * shape.k);
  std::vector<uint8_t> codes(shape.n * shape.k);
  std::ranges::generate(tokens, [&] { return 0x3F00 | (random() & 0x80FF); });  // magnitudes from 0.5 to 2
  std::ranges::generate(codes, [&] { return random() & 0xFE; });                // never NaN
  const int64_t scale_cols = (shape.k + scheme.block_cols - 1) / scheme.block_cols;
  std::vector<float> scales(shape.n * scale_cols, 0.01F);
  std::vector<uint16_t> results(shape.m * shape.n);

  const ng_tensor a = matrix(tokens.data(), NG_BFLOAT16, shape.m, shape.k);
  const ng_tensor out = matrix(results.data(), NG_BFLOAT16, shape.m, shape.n);
  const ng_tensor b{sizeof(ng_tensor),
                    codes.data(),
                    scheme.dtype,
                    2,
                    {shape.n, shape.k},
                    {shape.k, 1},
                    scales.data(),
                    {scale_cols, 1},
                    {scheme.block_rows, scheme.block_cols}};
  std::printf("| %ld, %ld, %ld | %s |", shape.m, shape.n, shape.k, scheme.name);
  for (const char* plan : kPlans) {
    const double seconds = best_seconds({.size = sizeof(ng_gemm_args), .a = &a, .b = &b, .out = &out}, plan);
    const auto flop = static_cast<double>(2 * shape.m * shape.n * shape.k);
    if (seconds > 0) std::printf(" %.3g ms (%.0f GFLOP/s)", 1e3 * seconds, 1e-9 * flop / seconds);
    std::printf(" |");
  }
  std::printf("\n");
}

}  // namespace

int main() {
  std::printf("| M, N, K | Weights |");
  for (const char* plan : kPlans) std::printf(" `%s` |", plan);
  std::printf("\n|---|---|--:|--:|--:|\n");
  for (const Shape& shape : kShapes) {
    for (const Scheme& scheme : kSchemes) print_row(shape, scheme);
  }
}
