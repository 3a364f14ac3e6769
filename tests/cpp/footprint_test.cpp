// The overlap test against a list of every byte.
#include "core/footprint.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <random>

#include "core/formats.hpp"

namespace ng {
namespace {

constexpr int kBytes = 4096;

struct Sample {
  ng_tensor tensor{.rank = 3};
  std::bitset<kBytes> bytes;
};

Sample random_sample(std::mt19937& random, uint8_t* memory) {
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  Sample sample;
  ng_tensor& tensor = sample.tensor;
  tensor.format = std::array{NG_E4M3, NG_FLOAT16, NG_FLOAT32}[between(0, 2)];
  for (int64_t& length : tensor.shape) length = between(1, 4);
  for (int64_t& stride : tensor.strides) stride = between(-20, 20);
  const int64_t size = bytes_of(static_cast<ng_format>(tensor.format), 1);
  const int64_t start = kBytes / 2 + size * between(-20, 20);
  tensor.data = memory + start;
  const auto [groups, rows, cols] = tensor.shape;
  for (int64_t i = 0; i < groups * rows * cols; ++i) {
    const int64_t offset = i / cols / rows * tensor.strides[0] + i / cols % rows * tensor.strides[1] +
                           i % cols * tensor.strides[2];
    for (int64_t byte = 0; byte < size; ++byte) sample.bytes.set(start + offset * size + byte);
  }
  return sample;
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
    ASSERT_EQ(share_a_byte(a.tensor, b.tensor), expected) << "trial " << trial;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(overlapping, kTrials / 10);
  EXPECT_LT(overlapping, kTrials * 9 / 10);
}

TEST(Footprint, SettlesColumnSlicesOfAnyHeight) {
  std::array<float, 4> memory{};
  const ng_tensor left{sizeof(ng_tensor), memory.data(), NG_FLOAT32, 2, {int64_t{1} << 40, 2}, {4, 1}};
  ng_tensor right = left;
  right.data = &memory[2];
  EXPECT_FALSE(share_a_byte(left, right));
  right.data = &memory[3];
  EXPECT_TRUE(share_a_byte(left, right));
}

}  // namespace
}  // namespace ng
