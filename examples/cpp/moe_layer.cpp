// Quantises random experts, routes some tokens and runs the layer on the CPU, then checks the result against
// the unquantised layer. For a GPU, pass device pointers, and the device's number and a stream in the
// context.
#include <narrowgauge.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr int64_t kTokens = 16;
constexpr int64_t kExperts = 8;
constexpr int64_t kTopK = 2;
constexpr int64_t kHidden = 256;
constexpr int64_t kIntermediate = 128;
constexpr int64_t kBlock = 128;

void check(ng_status status) {
  if (status == NG_OK) return;
  std::fprintf(stderr, "narrowgauge: %s\n", ng_last_error());
  std::exit(EXIT_FAILURE);
}

ng_tensor contiguous(void* data, ng_format format, const std::vector<int64_t>& shape) {
  ng_tensor tensor{
      .size = sizeof(ng_tensor), .data = data, .format = format, .rank = static_cast<int>(shape.size())};
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

// The workspace may hold anything, and one buffer can serve call after call.
ng_context cpu_context(std::vector<char>& workspace) {
  return {.size = sizeof(ng_context),
          .device = NG_CPU,
          .workspace = workspace.data(),
          .workspace_bytes = workspace.size()};
}

std::vector<float> random_floats(int64_t count, float deviation) {
  static std::mt19937 random(0);
  std::normal_distribution<float> normal(0.0F, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

float widen(uint16_t bfloat16) { return std::bit_cast<float>(uint32_t{bfloat16} << 16); }

// [experts, rows, cols] in FP32, and in e4m3 with 128 x 128 scales as a checkpoint would store them.
struct ExpertWeights {
  ExpertWeights(int64_t rows, int64_t cols)
      : exact(random_floats(kExperts * rows * cols, 1.0F / std::sqrt(static_cast<float>(cols)))),
        codes(exact.size()),
        scales(exact.size() / (kBlock * kBlock)),
        tensor(contiguous(codes.data(), NG_E4M3, {kExperts, rows, cols})) {
    tensor.scale = scales.data();
    tensor.scale_strides[0] = (rows / kBlock) * (cols / kBlock);
    tensor.scale_strides[1] = cols / kBlock;
    tensor.scale_strides[2] = 1;
    tensor.block[0] = tensor.block[1] = kBlock;

    const ng_tensor source = contiguous(exact.data(), NG_FLOAT32, {kExperts, rows, cols});
    const ng_quantize_args args{.size = sizeof(ng_quantize_args), .x = &source, .out = &tensor};
    size_t bytes = 0;
    check(ng_quantize_workspace(&args, NG_CPU, &bytes));
    std::vector<char> workspace(bytes);
    const ng_context context = cpu_context(workspace);
    check(ng_quantize(&args, &context));
  }

  [[nodiscard]] std::vector<float> exact_gemm(int64_t expert, const std::vector<float>& input) const {
    std::vector<float> output(tensor.shape[1]);
    const float* weight = &exact[expert * tensor.strides[0]];
    for (float& sum : output) {
      for (const float value : input) sum += *weight++ * value;
    }
    return output;
  }

  std::vector<float> exact;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  ng_tensor tensor;
};

struct Batch {
  std::vector<uint16_t> x, out = std::vector<uint16_t>(kTokens * kHidden);
  std::vector<float> logits = random_floats(kTokens * kExperts, 1.0F);
  std::vector<float> weights = std::vector<float>(kTokens * kTopK);
  std::vector<int32_t> ids = std::vector<int32_t>(kTokens * kTopK);
};

void run_layer(const ExpertWeights& gate_up, const ExpertWeights& down, Batch& batch) {
  const ng_tensor x = contiguous(batch.x.data(), NG_BFLOAT16, {kTokens, kHidden});
  const ng_tensor out = contiguous(batch.out.data(), NG_BFLOAT16, {kTokens, kHidden});
  const ng_tensor logits = contiguous(batch.logits.data(), NG_FLOAT32, {kTokens, kExperts});
  const ng_tensor weights = contiguous(batch.weights.data(), NG_FLOAT32, {kTokens, kTopK});
  const ng_tensor ids = contiguous(batch.ids.data(), NG_INT32, {kTokens, kTopK});
  const ng_route_args route{
      .size = sizeof(ng_route_args), .logits = &logits, .weights = &weights, .ids = &ids, .renormalize = 1};
  const ng_moe_args moe{.size = sizeof(ng_moe_args),
                        .x = &x,
                        .gate_up = &gate_up.tensor,
                        .down = &down.tensor,
                        .weights = &weights,
                        .ids = &ids,
                        .out = &out};

  size_t bytes = 0;
  check(ng_moe_workspace(&moe, NG_CPU, &bytes));
  std::vector<char> workspace(bytes);
  const ng_context context = cpu_context(workspace);
  check(ng_route(&route, &context));
  check(ng_moe(&moe, &context));
}

double error_against_unquantized(const ExpertWeights& gate_up, const ExpertWeights& down,
                                 const Batch& batch) {
  double error = 0;
  double norm = 0;
  for (int64_t token = 0; token < kTokens; ++token) {
    std::vector<float> input(kHidden);
    for (int64_t i = 0; i < kHidden; ++i) input[i] = widen(batch.x[token * kHidden + i]);
    std::vector<float> expected(kHidden);
    for (int64_t slot = token * kTopK; slot < (token + 1) * kTopK; ++slot) {
      std::vector<float> hidden = gate_up.exact_gemm(batch.ids[slot], input);
      for (int64_t i = 0; i < kIntermediate; ++i)
        hidden[i] *= hidden[kIntermediate + i] / (1 + std::exp(-hidden[i]));
      hidden.resize(kIntermediate);
      const std::vector<float> output = down.exact_gemm(batch.ids[slot], hidden);
      for (int64_t i = 0; i < kHidden; ++i) expected[i] += batch.weights[slot] * output[i];
    }
    for (int64_t i = 0; i < kHidden; ++i) {
      error += std::pow(widen(batch.out[token * kHidden + i]) - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main() {
  const char* backend = nullptr;
  check(ng_describe_device(NG_CPU, &backend));
  std::printf("narrowgauge %s on %s\n", ng_version(), backend);

  const ExpertWeights gate_up(2 * kIntermediate, kHidden);
  const ExpertWeights down(kHidden, kIntermediate);
  Batch batch;
  for (const float value : random_floats(kTokens * kHidden, 1.0F)) {
    batch.x.push_back(static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16));
  }
  run_layer(gate_up, down, batch);

  // e4m3 has three mantissa bits, so each rounding of weights or activations costs about 2.6%.
  const double error = error_against_unquantized(gate_up, down, batch);
  std::printf("relative error against the unquantised layer: %.3f\n", error);
  return error < 0.1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
