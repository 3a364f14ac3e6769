// Weight-only calls on the CPU, with zero points, NVFP4 and int8.
#include "gemm.hpp"
#include "layer.hpp"

namespace ng::test {
namespace {

using Values = std::vector<double>;

constexpr Encoding kHalves{NG_BFLOAT16, 1, 1};

struct WeightOnly : Gemm {
  explicit WeightOnly(const Encoding& weights = kInt4By32)
      : Gemm({.m = 1, .n = 2, .k = 64, .a = kHalves, .b = weights, .out = NG_FLOAT32}) {
    args.weight_only = 1;
  }

  [[nodiscard]] Values result() const {
    EXPECT_TRUE(succeeded(run()));
    return out.values();
  }

  HostTensor zero{NG_INT8, {2, 2}}, global_scale{NG_FLOAT32, {2, 1}};
};

TEST(WeightOnly, ActivationsKeepBitsThatFp8WouldLose) {
  WeightOnly gemm;
  gemm.a.set(0, 1 + 0x1p-7);
  EXPECT_EQ(gemm.result(), Values(2, 64 + 0x1p-7));
}

TEST(WeightOnly, ZeroPointsAreTakenFromTheirOwnGroups) {
  WeightOnly gemm;
  std::ranges::copy(Bytes{0, 1, 0xFF, 0x80}, gemm.zero.bytes.begin());
  gemm.b.zero = &gemm.zero;
  EXPECT_EQ(gemm.result(), (Values{32, 32 * (2 + 129)}));
}

TEST(WeightOnly, Nvfp4HasScalesOfSixteenAndAGlobalOne) {
  WeightOnly gemm(kNvfp4);
  gemm.b.scales[1] = 3;
  gemm.b.store_scales();
  EXPECT_EQ(gemm.result(), (Values{96, 64}));
  gemm.global_scale.assign({0.5, 4});
  gemm.b.global_scale = &gemm.global_scale;
  EXPECT_EQ(gemm.result(), (Values{48, 256}));
}

TEST(WeightOnly, Int8HasAScaleForEachRowOrEach128) {
  for (const auto& [encoding, sum] :
       {std::pair{kInt8PerRow, 3.0 * (127 - 143)}, {kInt8By128, 3.0 * 127 - 143}}) {
    Gemm gemm({.m = 1, .n = 1, .k = 144, .a = kHalves, .b = encoding, .out = NG_FLOAT32});
    gemm.args.weight_only = 1;
    gemm.b.fill(0);
    gemm.b.set(0, -128);
    gemm.b.set(1, -15);
    gemm.b.set(143, 127);
    gemm.b.scales.back() = 3;
    gemm.b.store_scales();
    ASSERT_TRUE(succeeded(gemm.run()));
    EXPECT_EQ(gemm.out.values(), Values{sum});
  }
}

TEST(WeightOnly, TheUnitLayerKeepsItsValue) {
  Layer layer;
  layer.extras.weight_only = 1;
  ASSERT_TRUE(succeeded(layer.run()));
  EXPECT_EQ(layer.out_row(0), Values(128, 1.5));
}

TEST(WeightOnly, WhatCannotBeHonouredIsRefused) {
  static const float scale = 1;
  expect_refusals<WeightOnly>({
      {"a_scale is set; nothing would be quantised with it", [](auto& c) { c.args.a_scale = &scale; }},
      {"only NVFP4 weights may", [](auto& c) { c.b.global_scale = &c.global_scale; }},
      {"with zero points; it needs 16-bit activations",
       [](auto& c) {
         c.b.zero = &c.zero;
         c.args.weight_only = 0;
       }},
  });
  WeightOnly nvfp4(kNvfp4);
  nvfp4.args.weight_only = 0;
  EXPECT_TRUE(refused(nvfp4.run(), "b is NVFP4; it needs 16-bit activations"));
}

TEST(WeightOnly, Int8IsSymmetricAndTakesNoFp8) {
  struct Int8 : WeightOnly {
    Int8() : WeightOnly(kInt8PerRow) {}
  };
  expect_refusals<Int8>({
      {"b is int8; it needs 16-bit activations", [](auto& c) { c.args.weight_only = 0; }},
      {"b is int8 and has zero points", [](auto& c) { c.b.zero = &c.zero; }},
      {"its int8 block must be (1, 128) or (1, -1)", [](auto& c) { c.b.block[1] = 64; }},
      {"b is int8 and its scale has dtype e8m0", [](auto& c) { c.b.scale_format = NG_E8M0; }},
  });
}

}  // namespace
}  // namespace ng::test
