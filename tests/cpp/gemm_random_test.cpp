// Random products: accuracy against float64, and bits that depend on nothing they should not.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "gemm.hpp"
#include "model.hpp"

namespace ng::test {
namespace {

constexpr Encoding kTallRows{NG_E4M3, 128, NG_WHOLE_AXIS};
constexpr Encoding kColumnGroups{NG_E4M3, NG_WHOLE_AXIS, 128};
constexpr std::array kActivations{
    kPerBlock,           kPerGroup, kPerRow, kPerTensor, kTallRows, kColumnGroups, Encoding{NG_BFLOAT16},
    Encoding{NG_FLOAT16}};
constexpr std::array kWeights{kPerBlock,
                              kPerGroup,
                              kPerRow,
                              kPerTensor,
                              kTallRows,
                              kColumnGroups,
                              kInt4By128,
                              kInt4By64,
                              kInt4By32,
                              kMxfp4,
                              kMxfp8,
                              kMxfp8Squares,
                              Encoding{NG_INT4, 1, 128, NG_FLOAT16},
                              Encoding{NG_E4M3, 128, 128, NG_E8M0},
                              Encoding{NG_E4M3, 1, NG_WHOLE_AXIS, NG_BFLOAT16}};

// The group whose weights a row uses, or -1. Rows are numbered group after group.
int64_t group_of(const Gemm& gemm, int64_t row) {
  const std::vector<double> entries = gemm.groups.values();
  switch (gemm.shape.grouping) {
    case Grouping::kOffsets: {
      const int64_t group = std::ranges::upper_bound(entries, row) - entries.begin() - 1;
      return group < gemm.shape.groups ? group : -1;
    }
    case Grouping::kBands:
      return static_cast<int64_t>(entries[row / 128]);
    case Grouping::kCounts:
      return static_cast<double>(row % gemm.shape.m) < entries[row / gemm.shape.m] ? row / gemm.shape.m : -1;
    default:
      return 0;
  }
}

// Every element under every plan: within its own rounding, and FP32's share of sums of about 1.
void expect_accurate(Gemm& gemm, const HostTensor* bias = nullptr) {
  gemm.args.bias = bias;
  const GemmShape& shape = gemm.shape;
  std::vector<double> model(gemm.out.count(), NAN);
  for (int64_t row = 0; row < std::ssize(model) / shape.n; ++row) {
    const int64_t group = group_of(gemm, row);
    if (group < 0) continue;
    const auto input = quantized_input(gemm.a, row / shape.m, row % shape.m, gemm.b, gemm.args.a_scale);
    for (int64_t col = 0; col < shape.n; ++col) {
      model[row * shape.n + col] =
          dot(gemm.b, group, col, input) +
          (bias == nullptr ? 0 : bias->get((bias->rank == 2 ? group * shape.n : 0) + col));
    }
  }
  const double rounding = shape.out == NG_BFLOAT16 ? 0x1p-8 : shape.out == NG_FLOAT16 ? 0x1p-11 : 0x1p-24;
  for (const std::string& plan : gemm.plans()) {
    gemm.options.plan = plan.c_str();
    gemm.out.fill(NAN);
    ASSERT_TRUE(succeeded(gemm.run()));
    for (int64_t i = 0; i < std::ssize(model); ++i) {
      const double value = gemm.out.get(i);
      ASSERT_TRUE(std::isnan(model[i]) ? std::isnan(value)
                                       : std::abs(value - model[i]) <= rounding * std::abs(model[i]) + 1e-5)
          << plan << ", element " << i << ": " << value << " is not " << model[i];
    }
  }
  gemm.options.plan = nullptr;
}

TEST(RandomGemm, AnyScaleLayoutGoesWithAnyOther) {
  unsigned seed = 0;
  for (const Encoding& a : kActivations) {
    for (const Encoding& b : kWeights) {
      SCOPED_TRACE(++seed);
      const int64_t k = has_whole_groups(b) ? 512 + b.block_cols : 560;
      for (const auto& [m, n] : {std::pair{131, 5}, {2, 139}}) {
        Gemm gemm({.m = m, .n = n, .k = k, .a = a, .b = b, .out = NG_FLOAT32});
        gemm.randomize(seed);
        expect_accurate(gemm);
      }
    }
  }
}

TEST(RandomGemm, MatchesFloat64OverShapesGroupsAndOptions) {
  const float saturating_scale = 0.005F;
  for (unsigned seed = 0; seed < 160; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(1 + random() % most); };
    const auto any_float = [&] { return std::array{NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16}[random() % 3]; };
    const Encoding b = kWeights[random() % kWeights.size()];
    const int64_t k = has_whole_groups(b) ? b.block_cols * up_to(3) : 16 * up_to(20);
    const bool tall = up_to(2) == 1;
    Gemm gemm({up_to(tall ? 300 : 20), up_to(tall ? 20 : 300), k,
               kActivations[random() % kActivations.size()], b, any_float(), kGroupings[seed % 4], up_to(4)});
    gemm.randomize(seed);

    const int64_t m = gemm.shape.m;
    std::vector<double> entries(gemm.groups.count());
    for (double& entry : entries) {
      entry =
          static_cast<double>(gemm.args.band_groups ? up_to(gemm.shape.groups + 1) - 2 : up_to(m + 1) - 1);
    }
    if (gemm.args.offsets != nullptr) std::ranges::sort(entries);
    for (int64_t i = 0; i < std::ssize(entries); ++i) gemm.groups.set(i, entries[i]);

    if (gemm.a.format != NG_E4M3 && up_to(2) == 1) gemm.args.a_scale = &saturating_scale;
    const bool each_group = gemm.b.rank == 3 && up_to(2) == 1;
    HostTensor bias = each_group ? HostTensor(any_float(), {gemm.shape.groups, gemm.shape.n})
                                 : HostTensor(any_float(), {gemm.shape.n});
    bias.randomize(random, 1);
    expect_accurate(gemm, up_to(2) == 1 ? &bias : nullptr);
  }
}

// Copies a matrix to every `step`th element of rows that are `stride` apart, with poison between.
HostTensor spread_out(const HostTensor& matrix, int64_t stride, int64_t step) {
  const int64_t cols = matrix.shape[matrix.rank - 1];
  HostTensor buffer(static_cast<ng_format>(matrix.format), {1, (matrix.count() / cols + 1) * stride});
  buffer.fill(matrix.format == NG_INT4 ? -8 : NAN);
  for (int64_t i = 0; i < matrix.count(); ++i) buffer.set(i / cols * stride + i % cols * step, matrix.get(i));
  return buffer;
}

std::vector<float> column_major(const std::vector<float>& scales, int64_t rows) {
  const int64_t cols = std::ssize(scales) / rows;
  std::vector<float> result(scales.size());
  for (int64_t i = 0; i < std::ssize(scales); ++i) result[i % cols * rows + i / cols] = scales[i];
  return result;
}

TEST(RandomGemm, StridesAreHonoured) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kCols = 13;
  for (const Encoding& encoding : {kPerGroup, kInt4By64}) {
    Gemm gemm({.m = kRows, .n = kCols, .k = 640, .b = encoding});
    gemm.randomize(1);
    std::mt19937 random(1);
    HostTensor bias(NG_FLOAT16, {kCols});
    bias.randomize(random, 1);
    expect_accurate(gemm, &bias);
    const HostTensor expected = spread_out(gemm.out, kCols + 2, 1);

    gemm.out.fill(NAN);
    const HostTensor a = spread_out(gemm.a, 656, 1);
    const HostTensor b = spread_out(gemm.b, 672, 1);
    const HostTensor out = spread_out(gemm.out, kCols + 2, 1);
    const HostTensor sparse_bias = spread_out(bias, 3 * kCols, 3);
    const auto move = [](HostTensor& tensor, const HostTensor& buffer, int64_t stride) {
      tensor.data = buffer.data;
      tensor.strides[0] = stride;
    };
    move(gemm.a, a, 656);
    move(gemm.b, b, 672);
    move(gemm.out, out, kCols + 2);
    move(bias, sparse_bias, 3);
    for (HostTensor* tensor : {&gemm.a, &gemm.b}) {
      std::ranges::copy(column_major(tensor->scales, tensor->shape[0]), tensor->scale);
      tensor->scale_strides[0] = 1;
      tensor->scale_strides[1] = tensor->shape[0];
    }
    gemm.options.plan = "cpu portable short-passes";  // the last of expect_accurate's
    ASSERT_TRUE(succeeded(gemm.run()));
    EXPECT_EQ(out.bytes, expected.bytes);
  }
}

TEST(RandomGemm, NarrowScalesMayHaveAnyStridesAndOnlyTheirOwnAlignment) {
  constexpr int64_t kCols = 13;
  constexpr int64_t kGroups = 9;
  for (const Encoding& encoding : {kInt4By32, kMxfp4, kMxfp8}) {
    Gemm gemm({.m = 5, .n = kCols, .k = 32 * kGroups, .b = encoding});
    gemm.randomize(4);
    ASSERT_TRUE(succeeded(gemm.run()));
    const Bytes expected = gemm.out.bytes;

    // Column-major, with the rows backwards, after one NaN.
    const int64_t size = bytes_of(encoding.scale_format, 1);
    Bytes moved(gemm.b.narrow_scales.size() + size, 0xFF);
    for (int64_t i = 0; i < kCols * kGroups; ++i) {
      std::copy_n(&gemm.b.narrow_scales[i * size], size,
                  &moved[(i % kGroups * kCols + kCols - i / kGroups) * size]);
    }
    gemm.b.scale = reinterpret_cast<float*>(&moved[kCols * size]);
    gemm.b.scale_strides[0] = -1;
    gemm.b.scale_strides[1] = kCols;
    gemm.out.fill(NAN);
    ASSERT_TRUE(succeeded(gemm.run()));
    EXPECT_EQ(gemm.out.bytes, expected);
  }
}

TEST(RandomGemm, BitsDoNotDependOnTheBatch) {
  for (const Encoding& b : {kPerBlock, kInt4By128, kMxfp4, kMxfp8}) {
    Gemm gemm({.m = 200, .n = 29, .k = 4096, .a = {NG_BFLOAT16}, .b = b, .out = NG_FLOAT32});
    gemm.randomize(2);
    for (const std::string& plan : gemm.plans()) {
      gemm.options.plan = plan.c_str();
      Bytes in_full_batch;
      for (const int64_t rows : {200, 33, 32, 31, 3, 2, 1}) {
        gemm.a.shape[0] = gemm.out.shape[0] = rows;
        gemm.out.fill(NAN);
        ASSERT_TRUE(succeeded(gemm.run()));
        if (in_full_batch.empty()) in_full_batch = gemm.out.bytes;
        EXPECT_TRUE(
            std::equal(in_full_batch.begin(), in_full_batch.begin() + rows * 29 * 4, gemm.out.bytes.begin()))
            << plan << ", " << rows << " rows";
      }
    }
  }
}

TEST(RandomGemm, BitsDoNotDependOnThreadsOrRoundingMode) {
  Gemm gemm({.m = 200, .n = 300, .k = 576, .a = {NG_BFLOAT16}, .b = kInt4By64, .out = NG_FLOAT32});
  gemm.randomize(3);
  ASSERT_TRUE(succeeded(gemm.run()));
  const Bytes expected = gemm.out.bytes;
  for (const int threads : {1, 2, 0}) {
    gemm.options.max_sms = threads;
    gemm.out.fill(NAN);
    std::fesetround(FE_UPWARD);
    EXPECT_TRUE(succeeded(gemm.run()));
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(gemm.out.bytes, expected) << threads << " threads";
  }
}

}  // namespace
}  // namespace ng::test
