// The overlap test against a list of every byte.
#include "api/footprint.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <random>

#include "core/error.hpp"

namespace ng::api {
namespace {

constexpr int kBytes = 4096;

struct Sample {
  Tensor tensor;
  std::bitset<kBytes> bytes;
};

Sample random_sample(std::mt19937& random, uint8_t* memory) {
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  Sample sample;
  Tensor& tensor = sample.tensor;
  tensor.format = std::array{NG_E4M3, NG_FLOAT16, NG_FLOAT32}[between(0, 2)];
  for (int64_t* length : {&tensor.groups, &tensor.rows, &tensor.cols}) *length = between(1, 4);
  for (int64_t* stride : {&tensor.group_stride, &tensor.row_stride, &tensor.col_stride})
    *stride = between(-20, 20);
  const int64_t size = element_bytes(tensor.format);
  const int64_t start = kBytes / 2 + size * between(-20, 20);
  tensor.data = memory + start;
  for (int64_t i = 0; i < tensor.groups * tensor.rows * tensor.cols; ++i) {
    const int64_t offset =
        tensor.offset(i / tensor.cols / tensor.rows, i / tensor.cols % tensor.rows, i % tensor.cols);
    for (int64_t byte = 0; byte < size; ++byte) sample.bytes.set(start + offset * size + byte);
  }
  return sample;
}

bool overlap(const Tensor& a, const Tensor& b) {
  try {
    Footprint::of_data(a).require_apart_from(Footprint::of_data(b));
    return false;
  } catch (const Error&) {
    return true;
  }
}

TEST(Footprint, FindsExactlyThePairsThatShareAByte) {
  constexpr int kTrials = 20000;
  alignas(8) std::array<uint8_t, kBytes> memory{};
  std::mt19937 random(0);
  int overlapping = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Sample a = random_sample(random, memory.data());
    const Sample b = random_sample(random, memory.data());
    const bool expected = (a.bytes & b.bytes).any();
    ASSERT_EQ(overlap(a.tensor, b.tensor), expected) << "trial " << trial;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(overlapping, kTrials / 10);
  EXPECT_LT(overlapping, kTrials * 9 / 10);
}

TEST(Footprint, SettlesColumnSlicesOfAnyHeight) {
  std::array<float, 4> memory{};
  Tensor left;
  left.data = memory.data();
  left.rows = int64_t{1} << 40;
  left.cols = 2;
  left.row_stride = 4;
  Tensor right = left;
  right.data = &memory[2];
  EXPECT_FALSE(overlap(left, right));
  right.data = &memory[3];
  EXPECT_TRUE(overlap(left, right));
}

}  // namespace
}  // namespace ng::api
