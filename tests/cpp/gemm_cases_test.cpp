// Small products whose results are known exactly. Most restate a fault that users met in other kernels.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "gemm.hpp"

namespace ng::test {
namespace {

constexpr double kUnwritten = -7;

struct Rows {
  int64_t count;
  double value;
};

// Under every plan. `runs` cover all rows of the output, group after group.
void expect_rows(Gemm& gemm, std::initializer_list<Rows> runs) {
  std::vector<double> expected;
  for (const Rows& rows : runs) expected.insert(expected.end(), rows.count * gemm.shape.n, rows.value);
  ASSERT_EQ(std::ssize(expected), gemm.out.count());
  for (const std::string& plan : gemm.plans()) {
    gemm.options.plan = plan.c_str();
    gemm.out.fill(kUnwritten);
    ASSERT_TRUE(succeeded(gemm.run())) << plan;
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      const double value = gemm.out.get(i);
      ASSERT_TRUE(value == expected[i] || (std::isnan(value) && std::isnan(expected[i])))
          << plan << ", row " << i / gemm.shape.n << ": " << value << " is not " << expected[i];
    }
  }
  gemm.options.plan = nullptr;
}

void expect_ones(const GemmShape& shape) {
  Gemm gemm(shape);
  expect_rows(gemm, {{shape.m, static_cast<double>(shape.k)}});
}

// So that a row tells which group it used: group g gives (g + 1) K.
void number_groups(Gemm& gemm) {
  for (int64_t i = 0; i < std::ssize(gemm.b.scales); ++i) {
    const int64_t group = i / gemm.b.scale_strides[0];
    gemm.b.scales[i] = static_cast<float>(group + 1);
  }
}

// Address space that faults when touched, but for the bytes put there.
class Minefield {
 public:
  explicit Minefield(size_t bytes)
      : bytes_(bytes),
        start_(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {}
  Minefield(const Minefield&) = delete;
  Minefield& operator=(const Minefield&) = delete;
  ~Minefield() { munmap(start_, bytes_); }

  static constexpr int64_t kPage = 65536;  // a multiple of every page size

  [[nodiscard]] bool reserved() const { return start_ != MAP_FAILED; }

  // They end exactly at `end`, a multiple of kPage.
  void* put(const uint8_t* source, int64_t count, int64_t end) const {
    EXPECT_EQ(mprotect(shifted(start_, end - kPage), kPage, PROT_READ | PROT_WRITE), 0);
    auto* target = static_cast<uint8_t*>(shifted(start_, end - count));
    std::copy_n(source, count, target);
    return target;
  }

 private:
  size_t bytes_;
  void* start_;
};

TEST(OnesGemm, AnyNumberOfRows) {
  for (const int64_t m : {1, 8, 16, 33, 64}) expect_ones({.m = m, .n = 136, .k = 4096});
  for (int64_t m = 1; m <= 300; m += m < 8 ? 1 : 47) expect_ones({.m = m, .n = 192, .k = 256});
}

TEST(OnesGemm, AnyNumberOfColumnsInEveryOutputFormat) {
  for (const ng_format out : {NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16}) {
    for (const int64_t n : {1, 3, 7, 9, 127, 129}) {
      for (const int64_t m : {2, 5}) expect_ones({.m = m, .n = n, .k = 16, .out = out});
    }
  }
}

TEST(OnesGemm, AnyDepth) {
  for (int64_t k = 128; k <= 1280; k += 128) expect_ones({.m = 7, .n = 16, .k = k});
  expect_ones({.m = 1, .k = 8192});
  expect_ones({.m = 5, .n = 1, .k = 1 << 20});
}

TEST(OnesGemm, GroupsNeedNoPadding) {
  Gemm gemm({.m = 137, .n = 256, .k = 256, .grouping = Grouping::kOffsets, .groups = 4});
  number_groups(gemm);
  gemm.groups.assign({0, 1, 1, 130, 137});
  expect_rows(gemm, {{1, 256}, {129, 768}, {7, 1024}});
}

TEST(OnesGemm, TilesDoNotStraddleGroups) {
  Gemm gemm({.m = 768, .n = 384, .k = 256, .grouping = Grouping::kOffsets});
  number_groups(gemm);
  gemm.groups.assign({0, 384, 768});
  expect_rows(gemm, {{384, 256}, {384, 512}});
}

TEST(OnesGemm, OffsetsAreClampedAndNeverGoBack) {
  Gemm gemm({.m = 10, .grouping = Grouping::kOffsets, .groups = 4});
  number_groups(gemm);
  gemm.groups = HostTensor(NG_INT64, {5});
  gemm.groups.assign({2, 5, 1, 7, 8});
  expect_rows(gemm, {{2, kUnwritten}, {3, 128}, {2, 384}, {1, 512}, {2, kUnwritten}});
  gemm.groups.assign({-0x1p62, -1, 4, 0x1p32, 6});
  expect_rows(gemm, {{4, 256}, {6, 384}});
}

TEST(OnesGemm, BandsThatNameNoGroupAreNotWritten) {
  Gemm gemm({.m = 641, .n = 8, .grouping = Grouping::kBands});
  number_groups(gemm);
  gemm.groups = HostTensor(NG_INT64, {6});
  gemm.groups.assign({1, -1, 2, 0x1p32, 0, 1});
  expect_rows(gemm, {{128, 256}, {384, kUnwritten}, {128, 128}, {1, 256}});
}

TEST(OnesGemm, MoreBandsThanOnePassHolds) {
  expect_ones({.m = 1025 * 128 + 1, .n = 1, .k = 16, .grouping = Grouping::kBands});
}

TEST(OnesGemm, CountsAreClampedAndRowsPastThemAreLeftAlone) {
  Gemm gemm({.m = 3, .grouping = Grouping::kCounts, .groups = 4});
  number_groups(gemm);
  gemm.groups.assign({1, -2, 1000, 0});
  for (int64_t i = 128; i < 6 * 128; ++i) gemm.a.set(i, NAN);
  expect_rows(gemm, {{1, 128}, {5, kUnwritten}, {3, 384}, {3, kUnwritten}});
  gemm.groups.fill(0);
  expect_rows(gemm, {{12, kUnwritten}});
}

TEST(OnesGemm, AThousandGroups) {
  Gemm gemm({.m = 1, .n = 1, .k = 16, .grouping = Grouping::kCounts, .groups = 1024});
  expect_rows(gemm, {{1024, 16}});
}

TEST(OnesGemm, NanStaysInItsRowAndZerosGiveZeros) {
  for (const Encoding& b : {kPerBlock, kPerRow, kInt4By64}) {
    Gemm gemm({.m = 5, .k = 256, .a = {NG_FLOAT16}, .b = b});
    gemm.a.set(256 + 200, NAN);
    for (int64_t i = 3 * 256; i < 4 * 256; ++i) gemm.a.set(i, 0);
    expect_rows(gemm, {{1, 256}, {1, NAN}, {1, 256}, {1, 0}, {1, 256}});
    std::ranges::fill(gemm.b.scales, 0.0F);
    expect_rows(gemm, {{1, 0}, {1, NAN}, {3, 0}});
  }
}

TEST(OnesGemm, ScalesAlongKAreUsedAsStored) {
  Gemm gemm({.m = 1, .k = 384});
  std::ranges::copy(std::array{1.0F, 2.0F, 4.0F}, gemm.b.scale);
  expect_rows(gemm, {{1, 896}});
  for (float& scale : gemm.b.scales) scale *= 0x1p-27F;
  for (float& scale : gemm.a.scales) scale *= 0x1p24F;
  expect_rows(gemm, {{1, 112}});
}

TEST(OnesGemm, ActivationsAreGroupedByTheBlockThatTheWeightsDeclare) {
  // Beside 2^20, a scale for the whole row rounds 1 to 0. Only the ones meet a weight.
  for (const auto& [b, sum] : {std::pair{kPerBlock, 128.0},
                               {{NG_E4M3, NG_WHOLE_AXIS, 128}, 0},
                               {kPerGroup, 0},
                               {kPerRow, 0},
                               {kPerTensor, 0},
                               {kInt4By128, 0}}) {
    Gemm gemm({.m = 1, .k = 256, .a = {NG_BFLOAT16}, .b = b});
    gemm.a.set(0, 0x1p20);
    for (int64_t i = 0; i < gemm.b.count(); ++i) gemm.b.set(i, i % 256 < 128 ? 0 : 1);
    expect_rows(gemm, {{1, sum}});
  }
}

TEST(OnesGemm, RowsMayLieAGibibyteApart) {
  constexpr int64_t kGap = int64_t{1} << 30;
  const Minefield field(2 * kGap + Minefield::kPage);
  if (!field.reserved()) GTEST_SKIP() << "cannot reserve 2 GiB of address space";
  Gemm gemm({.m = 3});
  for (int64_t row = 2; row >= 0; --row) {
    gemm.a.fill(static_cast<double>(row + 1));
    gemm.a.data = field.put(gemm.a.bytes.data(), 128, row * kGap + Minefield::kPage);
  }
  gemm.a.strides[0] = kGap;
  expect_rows(gemm, {{1, 128}, {1, 256}, {1, 384}});
}

TEST(OnesGemm, ReadsNeitherAnEmptyGroupNorPastARaggedOne) {
  for (const auto& [b, k] : {std::pair{kPerRow, 48}, {kInt4By64, 64}}) {
    for (const int64_t m : {1, 5}) {
      Gemm gemm({.m = m, .n = 3, .k = k, .b = b, .grouping = Grouping::kCounts});
      gemm.groups.set(1, 0);
      const Minefield field(4 * Minefield::kPage);
      ASSERT_TRUE(field.reserved());
      gemm.b.data = field.put(gemm.b.bytes.data(), std::ssize(gemm.b.bytes) / 2, Minefield::kPage);
      gemm.b.scale = static_cast<float*>(
          field.put(reinterpret_cast<uint8_t*>(gemm.b.scale), 3 * sizeof(float), 3 * Minefield::kPage));
      expect_rows(gemm, {{m, static_cast<double>(k)}, {m, kUnwritten}});
    }
  }
}

TEST(Int4Gemm, TheEvenColumnIsInTheLowNibbleAndMinusEightIsExact) {
  const float static_scale = 0.25F;
  Gemm gemm({.m = 1, .a = {NG_BFLOAT16}, .b = kInt4By128});
  std::ranges::fill(gemm.b.bytes, 0x78);
  std::ranges::fill(gemm.b.scales, 0.5F);
  for (int64_t k = 1; k < 128; k += 2) gemm.a.set(k, 2);
  gemm.args.a_scale = &static_scale;
  expect_rows(gemm, {{1, 192}});
  std::ranges::fill(gemm.b.bytes, 0x87);
  expect_rows(gemm, {{1, -288}});
}

TEST(Int4Gemm, GroupsOf64) {
  Gemm gemm({.m = 1, .k = 192, .b = kInt4By64});
  for (size_t i = 0; i < gemm.b.scales.size(); ++i) gemm.b.scales[i] = static_cast<float>(1 << i % 3);
  expect_rows(gemm, {{1, 448}});
}

}  // namespace
}  // namespace ng::test
