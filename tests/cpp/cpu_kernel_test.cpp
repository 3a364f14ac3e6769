// The CPU's GEMM kernel on its own, in every instruction set that this processor runs.
#include <cmath>
#include <random>

#include "api/reader.hpp"
#include "cpu/kernels.hpp"
#include "host_tensor.hpp"

namespace ng::test {
namespace {

using plan::InstructionSet;

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector sets{InstructionSet::kPortable, InstructionSet::kAvx2, InstructionSet::kAvx512};
  std::erase_if(sets, [](InstructionSet set) { return set > cpu::best_instruction_set(); });
  return sets;
}

std::vector<float> multiply(InstructionSet set, const HostTensor& input, int rows,
                            const HostTensor& weights) {
  const api::Tensor view = api::Reader().tensor(&weights, "weights", api::kWeights, api::any_shape(2));
  std::vector<float> out(rows * view.rows, NAN);
  cpu::kernel_for(set, view.format)({.input = static_cast<const float*>(input.data),
                                     .rows = rows,
                                     .weights = &view,
                                     .cols = static_cast<int>(view.rows),
                                     .out = out.data(),
                                     .out_stride = view.rows});
  return out;
}

TEST(CpuKernel, ExistsForEveryFormat) {
  for (const InstructionSet set : usable_instruction_sets()) {
    for (const FormatInfo& info : kFormats)
      EXPECT_NE(cpu::kernel_for(set, info.format), nullptr) << info.name;
  }
}

TEST(CpuKernel, DecodesEveryE4m3CodeExactly) {
  constexpr int64_t kDepth = 48;
  HostTensor weights(NG_E4M3, {256, kDepth});
  for (int code = 0; code < 256; ++code) weights.bytes[code * kDepth + code % kDepth] = code;
  HostTensor ones(NG_FLOAT32, {5, kDepth});
  ones.fill(1);
  for (const InstructionSet set : usable_instruction_sets()) {
    for (const int rows : {1, 5}) {
      const std::vector<float> out = multiply(set, ones, rows, weights);
      for (int code = 0; code < 256; ++code) {
        const double value = weights.get(code * kDepth + code % kDepth);
        EXPECT_TRUE(std::isnan(value) ? std::isnan(out[code]) : out[code] == value)
            << name_of(set) << ", " << code;
      }
    }
  }
}

// A one-hot input picks out each column of the weights, which must be expected(n, k).
void expect_each_weight(const HostTensor& weights, const auto& expected) {
  const int64_t depth = weights.shape[1];
  HostTensor input(NG_FLOAT32, {5, depth});
  for (int k = 0; k < depth; ++k) {
    input.fill(0);
    input.set(k, 1);
    for (const InstructionSet set : usable_instruction_sets()) {
      for (const int rows : {1, 5}) {
        const std::vector<float> out = multiply(set, input, rows, weights);
        for (int n = 0; n < weights.shape[0]; ++n) ASSERT_EQ(out[n], expected(n, k)) << name_of(set);
      }
    }
  }
}

TEST(CpuKernel, DecodesEveryInt8InEveryPlaceExactly) {
  constexpr int kDepth = 48;
  HostTensor weights(kInt8PerRow, {256, kDepth});
  for (int i = 0; i < weights.count(); ++i) weights.bytes[i] = i / kDepth + i % kDepth;
  expect_each_weight(weights, [](int n, int k) { return (n + k + 128) % 256 - 128; });
}

TEST(CpuKernel, DecodesEveryNibbleInEveryPlaceExactly) {
  constexpr int kDepth = 64;
  for (const Encoding& encoding : {kInt4By64, kInt4By32, kMxfp4}) {
    HostTensor weights(encoding, {16, kDepth});
    for (int i = 0; i < weights.count(); ++i)
      weights.bytes[i / 2] |= (i / kDepth + i + i % kDepth / 16) % 16 << (i % 2 * 4);
    expect_each_weight(weights, [&](int n, int k) { return weights.get(n * kDepth + k); });
  }
}

TEST(CpuKernel, UsesEveryE8m0ScaleExactly) {
  constexpr int kDepth = 128;
  for (const Encoding& encoding : {kMxfp4, kMxfp8, Encoding{NG_E4M3, 1, 128, NG_E8M0}}) {
    HostTensor weights(encoding, {256, kDepth});
    for (int code = 0; code < 256; ++code) {
      weights.set(code * kDepth + kDepth - 1, -1.5);
      weights.narrow_scales[(code + 1) * weights.scale_strides[0] - 1] = code;
    }
    HostTensor ones(NG_FLOAT32, {5, kDepth});
    ones.fill(1);
    for (const InstructionSet set : usable_instruction_sets()) {
      for (const int rows : {1, 5}) {
        const std::vector<float> out = multiply(set, ones, rows, weights);
        for (int code = 0; code < 255; ++code)
          ASSERT_EQ(out[code], std::ldexp(-1.5, code - 127)) << name_of(set);
        EXPECT_TRUE(std::isnan(out[255])) << name_of(set);
      }
    }
  }
}

TEST(CpuKernel, UsesTheLargestFloat32ScalesExactly) {
  HostTensor weights(kPerRow, {8, 16});
  weights.set(0, 0.5);
  weights.set(16, 3);
  weights.scales[0] = -0x1.fffffep127F;
  HostTensor ones(NG_FLOAT32, {1, 16});
  ones.fill(1);
  for (const InstructionSet set : usable_instruction_sets()) {
    EXPECT_EQ(multiply(set, ones, 1, weights), (std::vector<float>{-0x1.fffffep126F, 3, 0, 0, 0, 0, 0, 0}))
        << name_of(set);
  }
}

TEST(CpuKernel, IsAccurateForEveryScaleLayoutAndSameForAnyHeight) {
  constexpr int kRows = 8;
  constexpr int64_t kCols = 136;
  constexpr int64_t kDepth = 1168;
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  HostTensor input(NG_FLOAT32, {kRows, kDepth});
  input.fill_with([&] { return normal(random); });
  for (const auto& [block_rows, block_cols] : {std::pair{128, 128}, {1, 128}, {1, -1}, {-1, -1}}) {
    HostTensor weights(NG_E4M3, {kCols, kDepth}, block_rows, block_cols);
    weights.fill_with([&] { return normal(random); });
    for (float& scale : weights.scales) scale = normal(random);
    for (const InstructionSet set : usable_instruction_sets()) {
      const std::vector<float> out = multiply(set, input, kRows, weights);
      for (int64_t i = 0; i < std::ssize(out); ++i) {
        double exact = 0;
        for (int64_t k = 0; k < kDepth; ++k)
          exact += input.dequantized(0, i / kCols, k) * weights.dequantized(0, i % kCols, k);
        ASSERT_NEAR(out[i], exact, 2e-4) << name_of(set);
      }
      for (int rows = 1; rows < kRows; ++rows) {
        EXPECT_EQ(multiply(set, input, rows, weights), std::vector(out.begin(), out.begin() + rows * kCols));
      }
    }
  }
}

}  // namespace
}  // namespace ng::test
