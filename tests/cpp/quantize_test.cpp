// ng_quantize on the CPU.
#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "cpu/numbers.hpp"
#include "host_tensor.hpp"

namespace ng::test {
namespace {

struct Quantizer {
  Quantizer(std::initializer_list<int64_t> shape, int64_t block_rows, int64_t block_cols,
            ng_format format = NG_FLOAT32)
      : x(format, shape), out(NG_E4M3, shape, block_rows, block_cols) {}

  [[nodiscard]] ng_status run() const {
    const ng_context context = cpu_context();
    return ng_quantize(&args, &context);
  }

  HostTensor x, out;
  ng_quantize_args args{.size = sizeof(ng_quantize_args), .x = &x, .out = &out};
};

TEST(Quantize, FollowsTheFormulaForEveryBlockAndFormat) {
  constexpr int64_t kRows = 130;
  constexpr int64_t kCols = 2051;
  std::mt19937 random(0);
  std::normal_distribution<double> normal;
  for (const auto& [block_rows, format] : {std::pair{1, NG_BFLOAT16}, {128, NG_FLOAT16}, {-1, NG_FLOAT32}}) {
    for (const int block_cols : {1, 128, -1}) {
      Quantizer call({2, kRows, kCols}, block_rows, block_cols, format);
      call.x.fill_with([&] { return normal(random); });
      ASSERT_TRUE(succeeded(call.run()));

      const int64_t height = block_rows < 0 ? kRows : block_rows;
      const int64_t width = block_cols < 0 ? kCols : block_cols;
      const auto block_of = [&](int64_t i) {
        return i / kCols / kRows * call.out.scale_strides[0] +
               i / kCols % kRows / height * call.out.scale_strides[1] + i % kCols / width;
      };
      const std::vector<double> values = call.x.values();
      std::vector<float> scales(call.out.scales.size(), 0x1p-126F);
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        scales[block_of(i)] = std::max(scales[block_of(i)], static_cast<float>(std::abs(values[i])) / 448);
      }
      ASSERT_EQ(call.out.scales, scales);
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        ASSERT_EQ(call.out.bytes[i], cpu::to_e4m3(static_cast<float>(values[i]) * (1 / scales[block_of(i)])));
      }
    }
  }
}

TEST(Quantize, ScaleRulesGiveKnownResults) {
  Quantizer call({1, 128}, 1, 128);
  const auto expect = [&](float scale, double element) {
    ASSERT_TRUE(succeeded(call.run()));
    EXPECT_EQ(call.out.scales[0], scale);
    EXPECT_EQ(call.out.values(), std::vector(128, element));
  };
  expect(0x1p-126F, 0);
  call.x.fill(3);
  expect(3.0F / 448, 448);
  call.args.pow2 = 1;
  expect(0x1p-7F, 384);
  call.args.amax_limit = 1.75F;
  expect(0x1p-8F, 448);
  call.args.amax_floor = 14;
  expect(0x1p-8F, 448);
  call.args.amax_limit = 0;
  expect(0x1p-5F, 96);
  call.args = {.size = sizeof(ng_quantize_args), .x = &call.x, .out = &call.out, .static_scale = 1};
  call.out.scales[0] = 0.5F;
  expect(0.5F, 6);
  call.out.scales[0] = 0;
  call.x.fill(0);
  expect(0, 0);
}

TEST(Quantize, NanSurvivesEveryClampAndStaysInItsBlock) {
  Quantizer call({2, 2}, 1, 128);
  call.x.assign({NAN, 1, 448, 2});
  call.args.pow2 = 1;
  call.args.amax_limit = 1000;
  call.args.amax_floor = 1;
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_TRUE(std::isnan(call.out.scales[0]) && std::isnan(call.out.get(0)));
  EXPECT_EQ(call.out.dequantized(0, 1, 1), 2);
}

TEST(Quantize, RowsPastACountAreNeitherReadNorWritten) {
  HostTensor counts(NG_INT64, {3});
  counts.assign({1, -5, 0x1p40});
  for (const int block_rows : {1, 128}) {
    Quantizer call({3, 2, 1}, block_rows, 128);
    call.x.assign({896, NAN, NAN, NAN, 1792, 1792});
    call.out.fill(7);
    call.args.counts = &counts;
    ASSERT_TRUE(succeeded(call.run()));
    EXPECT_EQ(call.out.values(), (std::vector<double>{448, 7, 7, 7, 448, 448}));
    EXPECT_EQ(call.out.scales,
              (block_rows == 1 ? std::vector<float>{2, 1, 1, 1, 4, 4} : std::vector<float>{2, 0x1p-126F, 4}));
  }
}

TEST(Quantize, Int4FollowsItsFormula) {
  std::mt19937 random(0);
  for (const Encoding& encoding : {kInt4By128, kInt4By64}) {
    Quantizer call({2, 3, 384}, 1, 128, NG_BFLOAT16);
    call.out = HostTensor(encoding, {2, 3, 384});
    call.x.randomize(random, 1);
    ASSERT_TRUE(succeeded(call.run()));
    const std::vector<double> values = call.x.values();
    for (int64_t first = 0; first < std::ssize(values); first += encoding.block_cols) {
      const auto group = std::span(values).subspan(first, encoding.block_cols);
      const auto [least, most] = std::ranges::minmax(group);
      const float scale = static_cast<float>(std::max(-least, most)) / 7;
      ASSERT_EQ(call.out.scales[first / encoding.block_cols], scale);
      for (int64_t i = 0; i < encoding.block_cols; ++i) {
        ASSERT_EQ(call.out.get(first + i), std::nearbyint(static_cast<float>(group[i]) * (1 / scale)));
      }
    }
  }
}

TEST(Quantize, Int4KeepsANanInItsScaleAndReachesMinusEightWithAStaticOne) {
  Quantizer call({1, 128}, 1, 128);
  call.out = HostTensor(kInt4By64, {1, 128});
  call.x.set(0, NAN);
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_TRUE(std::isnan(call.out.scales[0]));
  EXPECT_EQ(call.out.scales[1], 0x1p-126F);
  call.args.static_scale = 1;
  call.out.scales[0] = call.out.scales[1] = 0.5F;
  call.x.fill(-100);
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_EQ(call.out.bytes, Bytes(64, 0x88));
}

TEST(Quantize, EmptyTensorsAreANoOp) {
  EXPECT_TRUE(succeeded(Quantizer({0, 128}, -1, -1).run()));
  EXPECT_TRUE(succeeded(Quantizer({2, 4, 0}, 1, -1).run()));
}

TEST(Quantize, RefusalsSayWhyAndWriteNothing) {
  const auto expect_refused = [](const char* message, void (*spoil)(Quantizer&)) {
    Quantizer call({2, 8}, 1, 128);
    call.x.fill(3);
    spoil(call);
    EXPECT_TRUE(refused(call.run(), message));
    EXPECT_EQ(call.out.bytes, Bytes(16)) << message;
    EXPECT_EQ(call.out.scales, std::vector(2, 1.0F)) << message;
  };
  expect_refused("x has rank 1; it must have rank 2 or 3", [](Quantizer& q) { q.x.rank = 1; });
  expect_refused("out has shape [2, 4]", [](Quantizer& q) { q.out.shape[1] = 4; });
  expect_refused("out has block (0, 128)", [](Quantizer& q) { q.out.block[0] = 0; });
  expect_refused("the last stride of x is 2", [](Quantizer& q) { q.x.strides[1] = 2; });
  expect_refused("counts has dtype float32", [](Quantizer& q) { q.args.counts = &q.x; });
  expect_refused("amax_limit is -1", [](Quantizer& q) { q.args.amax_limit = -1; });
  expect_refused("amax_floor is -1", [](Quantizer& q) { q.args.amax_floor = -1; });
  expect_refused("amax_floor is 2 with a static scale", [](Quantizer& q) {
    q.args.amax_floor = 2;
    q.args.static_scale = 1;
  });
  expect_refused("pow2 is set with a static scale",
                 [](Quantizer& q) { q.args.pow2 = q.args.static_scale = 1; });
  expect_refused("amax_limit is 2 with a static scale", [](Quantizer& q) {
    q.args.amax_limit = 2;
    q.args.static_scale = 1;
  });
  expect_refused("out overlaps x", [](Quantizer& q) { q.out.data = q.x.data; });
  expect_refused("out.scale overlaps x", [](Quantizer& q) { q.out.scale = static_cast<float*>(q.x.data); });
  expect_refused("out.scale has a stride of 0", [](Quantizer& q) { q.out.scale_strides[0] = 0; });
}

}  // namespace
}  // namespace ng::test
