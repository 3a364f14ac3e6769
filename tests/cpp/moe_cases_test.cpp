// Small layers whose results are known exactly. Most restate a fault that users met in other MoE kernels.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "layer.hpp"

namespace ng::test {
namespace {

// `rows` holds each token's value, the last one repeating.
void expect_rows(Layer& layer, const std::vector<double>& rows) {
  for (const std::string& plan : layer.plans()) {
    layer.options.plan = plan.c_str();
    layer.out.fill(NAN);
    ASSERT_TRUE(succeeded(layer.run())) << plan;
    for (int64_t token = 0; token < layer.shape.tokens; ++token) {
      const double expected = rows[std::min<size_t>(token, rows.size() - 1)];
      for (const double value : layer.out_row(token)) {
        ASSERT_TRUE(value == expected || (std::isnan(value) && std::isnan(expected)))
            << plan << ", token " << token << ": " << value << " is not " << expected;
      }
    }
  }
  layer.options.plan = nullptr;
}

TEST(UnitMoe, RunsInBothHalfFormats) {
  for (const ng_format format : {NG_BFLOAT16, NG_FLOAT16}) {
    Layer layer({.format = format});
    expect_rows(layer, {1.5});
  }
}

TEST(UnitMoe, RunsInEverySchemeAndSeesReloadedWeights) {
  for (const Encoding& encoding : {kPerBlock, kPerRow, kPerTensor, kInt4By128, kInt4By64}) {
    Layer layer({.gate_up = encoding});
    expect_rows(layer, {1.5});
    for (float& scale : layer.down.scales) scale *= 2;
    expect_rows(layer, {3});
    layer.down.fill(-8);
    expect_rows(layer, {-24});
  }
}

TEST(UnitMoe, RepeatedIdAddsTwice) {
  Layer layer;
  layer.ids.assign({2, 2, 0, 1});
  expect_rows(layer, {3, 1.5});
}

TEST(UnitMoe, IdThatNamesNoExpertAddsNothingEvenWithNanWeight) {
  Layer layer;
  layer.ids.assign({3, -1, -1, 4});
  layer.weights.assign({0.5, NAN, NAN, INFINITY});
  expect_rows(layer, {2, 0});
  layer.ids.fill(-1);
  expect_rows(layer, {0});
}

TEST(UnitMoe, WideIdsAreNotTruncated) {
  Layer layer;
  layer.ids = HostTensor(NG_INT64, {2, 2});
  layer.ids.assign({0x1p32, 3, -0x1p32, 1});
  expect_rows(layer, {2, 1});
}

TEST(UnitMoe, ExpertMapTranslatesAndDropsIds) {
  Layer layer({.tokens = 3});
  HostTensor map(NG_INT64, {6});
  map.assign({-1, 3, 9, 0x1p32, 0, 1});
  layer.args.expert_map = &map;
  layer.ids.assign({0, 1, 5, 6, 2, 3});
  expect_rows(layer, {2, 1, 0});
}

TEST(UnitMoe, NoTokensAndNullPointersIsANoOp) {
  Layer layer({.tokens = 0});
  ASSERT_EQ(layer.x.data, nullptr);
  const ng_context context = cpu_context();
  EXPECT_TRUE(succeeded(ng_moe(&layer.args, &context)));
  layer.options.plan = "fastest";
  EXPECT_TRUE(refused(ng_moe(&layer.args, &context), "plan is \"fastest\""));
}

TEST(UnitMoe, TinyScalesLoseNothing) {
  Layer layer;
  for (size_t up = 1; up < layer.gate_up.scales.size(); up += 2) layer.gate_up.scales[up] = 0x1p-27F;
  for (float& scale : layer.down.scales) scale *= 0x1p24F;
  expect_rows(layer, {1.5});
}

TEST(UnitMoe, ZeroRowsAndZeroScalesGiveZeros) {
  Layer layer;
  for (int col = 0; col < 128; ++col) layer.x.set(col, 0);
  expect_rows(layer, {0, 1.5});
  const float zero = 0;
  layer.args.token_scale = layer.args.hidden_scale = &zero;
  expect_rows(layer, {0});
  layer.args.token_scale = layer.args.hidden_scale = nullptr;
  std::fill(layer.gate_up.scales.begin(), layer.gate_up.scales.end(), 0.0F);
  expect_rows(layer, {0});
}

TEST(UnitMoe, NanAndInfinityStayInTheirRows) {
  for (const ng_activation activation : {NG_SILU, NG_GELU, NG_GELU_TANH}) {
    Layer layer({.tokens = 9});
    layer.args.activation = activation;
    layer.args.limit = 100;
    layer.x.set(5, NAN);
    layer.x.set(2 * 128 + 77, INFINITY);
    expect_rows(layer, {NAN, 1.5, NAN, 1.5});
  }
}

TEST(UnitMoe, NanWeightsReachOnlyTheirExpertsTokens) {
  Layer layer;
  layer.ids.assign({0, 1, 0, 2});
  layer.gate_up.set(2 * layer.gate_up.strides[0] + 999, NAN);
  layer.down.scales[3] = NAN;
  expect_rows(layer, {1.5, NAN});
}

TEST(UnitMoe, WorkspaceServesAnyRouting) {
  Layer layer({.tokens = 256});
  for (int slot = 0; slot < 512; ++slot) layer.ids.set(slot, 2 + slot % 2);
  expect_rows(layer, {3.5});
}

TEST(UnitMoe, RoutedScaleAppliesBeforeAdd) {
  Layer layer;
  HostTensor add(NG_BFLOAT16, {2, 128});
  add.fill(10);
  const float routed_scale = 4;
  layer.args.add = &add;
  layer.args.routed_scale = &routed_scale;
  expect_rows(layer, {16});
}

TEST(UnitMoe, RoutingTensorsTakeAnyStrides) {
  Layer layer;
  layer.ids.assign({0, 1, 2, 3});
  layer.ids.data = static_cast<int32_t*>(layer.ids.data) + 1;
  layer.ids.strides[0] = -1;
  layer.ids.strides[1] = 2;
  layer.weights.strides[0] = layer.weights.strides[1] = 0;
  expect_rows(layer, {3, 2});
}

TEST(UnitMoe, OffsetsPass32Bits) {
  constexpr int64_t kGap = int64_t{1} << 31;
  constexpr size_t kSpan = 4 * kGap + (1 << 20);
  void* mapping =
      mmap(nullptr, kSpan, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) GTEST_SKIP() << "cannot reserve 8 GiB of address space";

  // Rows and experts lie 2^31 elements apart, and the three tensors are interleaved.
  Layer layer({.tokens = 3, .experts = 3});
  layer.ids.assign({0, 0, 1, 1, 2, 2});
  const auto spread = [&](const HostTensor& tensor, int64_t offset, int64_t element_size) {
    ng_tensor far = static_cast<const ng_tensor&>(tensor);
    far.data = static_cast<uint8_t*>(mapping) + offset;
    far.strides[0] = kGap;
    const int64_t slice = tensor.strides[0] * element_size;
    for (int64_t index = 0; index < 3; ++index) {
      std::memcpy(static_cast<uint8_t*>(far.data) + index * kGap * element_size, &tensor.bytes[index * slice],
                  slice);
    }
    return far;
  };
  const ng_tensor x = spread(layer.x, 0, 2);
  const ng_tensor out = spread(layer.out, 256, 2);
  const ng_tensor gate_up = spread(layer.gate_up, 512, 1);
  layer.args.x = &x;
  layer.args.out = &out;
  layer.args.gate_up = &gate_up;
  EXPECT_TRUE(succeeded(layer.run()));
  for (int token = 0; token < 3; ++token) {
    std::memcpy(layer.out.data, static_cast<uint16_t*>(out.data) + token * kGap, 256);
    EXPECT_EQ(layer.out_row(0), std::vector<double>(128, token + 1));
  }
  munmap(mapping, kSpan);
}

}  // namespace
}  // namespace ng::test
