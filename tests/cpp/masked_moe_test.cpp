// ng_masked_moe on the CPU. Its arithmetic is held to that of ng_moe, which is tested against float64.
#include <algorithm>
#include <cmath>

#include "layer.hpp"

namespace ng::test {
namespace {

// Under every plan, live rows equal the flat layer's and the others keep their NaN.
void expect_same_as_flat(MaskedLayer& layer) {
  for (const std::string& plan : plans_of(layer.args, ng_masked_moe_plans)) {
    layer.flat.options.plan = plan.c_str();
    layer.out.fill(NAN);
    ASSERT_TRUE(succeeded(layer.run()));
    ASSERT_TRUE(succeeded(layer.flat.run()));
    const int64_t capacity = layer.x.shape[1];
    for (int64_t row = 0; row < layer.flat.shape.tokens; ++row) {
      const std::vector<double> actual = layer.out.row(row / capacity, row % capacity);
      if (static_cast<double>(row % capacity) < layer.counts.get(row / capacity)) {
        ASSERT_EQ(actual, layer.flat.out_row(row)) << plan << ", row " << row;
      } else {
        ASSERT_TRUE(std::ranges::all_of(actual, [](double value) { return std::isnan(value); })) << row;
      }
    }
  }
  layer.flat.options.plan = nullptr;
}

TEST(MaskedMoe, UnitExpertsReturnTheirNumber) {
  MaskedLayer layer;
  ASSERT_TRUE(succeeded(layer.run()));
  for (int expert = 0; expert < 4; ++expert) {
    EXPECT_EQ(layer.out.row(expert, 1), std::vector<double>(128, expert + 1));
  }
}

TEST(MaskedMoe, AgreesWithMoeInEverySchemeWhateverLiesPastTheCounts) {
  const float static_scale = 0.01F;
  for (const Encoding& weights : {kPerBlock, kPerRow, kPerTensor, kInt4By128, kInt4By64}) {
    const int64_t unit = weights.format == NG_INT4 ? weights.block_cols : 48;
    MaskedLayer layer({.tokens = 100,
                       .hidden = 3 * unit,
                       .intermediate = 3 * unit,
                       .format = NG_FLOAT16,
                       .gate_up = weights});
    layer.randomize(1);
    layer.counts.assign({2, -1, 1000, 0});
    for (int64_t i = 2 * 3 * unit; i < 200 * 3 * unit; ++i) layer.x.set(i, NAN);
    expect_same_as_flat(layer);

    layer.args.token_scale = layer.flat.args.token_scale = &static_scale;
    layer.args.hidden_scale = layer.flat.args.hidden_scale = &static_scale;
    layer.args.activation = layer.flat.args.activation = NG_GELU_TANH;
    layer.args.limit = layer.flat.args.limit = 0.75F;
    layer.counts.assign({0, 0, 7, 1});
    expect_same_as_flat(layer);
  }
}

TEST(MaskedMoe, TakesE4m3TokensWithColumnMajorScales) {
  MaskedLayer layer({.tokens = 5, .hidden = 256, .gate_up = kInt4By128});
  layer.x = HostTensor(kPerGroup, {4, 5, 256});
  layer.flat.x = HostTensor(kPerGroup, {20, 256});
  layer.randomize(2);
  layer.x.scale_strides[1] = 1;
  layer.x.scale_strides[2] = 5;
  for (int i = 0; i < 40; ++i) {
    layer.flat.x.scales[i] = layer.x.scales[i / 10 * 10 + i % 2 * 5 + i % 10 / 2] =
        0.1F * static_cast<float>(i + 1);
  }
  expect_same_as_flat(layer);
}

TEST(MaskedMoe, OutMayBeX) {
  MaskedLayer layer({.tokens = 7, .hidden = 272});
  for (const std::string& plan : plans_of(layer.args, ng_masked_moe_plans)) {
    layer.flat.options.plan = plan.c_str();
    layer.randomize(3);
    for (const HostTensor* out : {&layer.out, &layer.x}) {
      layer.args.out = out;
      ASSERT_TRUE(succeeded(layer.run()));
    }
    EXPECT_EQ(layer.x.bytes, layer.out.bytes) << plan;
  }
}

TEST(MaskedMoe, NoRowsAndNullPointersIsANoOp) {
  MaskedLayer layer({.tokens = 0});
  layer.counts.data = nullptr;
  EXPECT_TRUE(succeeded(layer.run()));
}

TEST(MaskedMoe, RefusalsSayWhyAndWriteNothing) {
  expect_refusals<MaskedLayer>({
      {"counts is NULL", [](auto& l) { l.args.counts = nullptr; }},
      {"counts.data is NULL", [](auto& l) { l.counts.data = nullptr; }},
      {"counts has shape [3]; it must be [E] = [4]", [](auto& l) { l.counts.shape[0] = 3; }},
      {"x has rank 2; it must have rank 3", [](auto& l) { l.args.x = &l.flat.x; }},
      {"x has shape [3, 2, 128]; it must be [E, C, H] = [4, 2, 128]", [](auto& l) { l.x.shape[0] = 3; }},
      {"out has shape [4, 1, 128]", [](auto& l) { l.out.shape[1] = 1; }},
      {"out has dtype float16; it must be bfloat16", [](auto& l) { l.out.format = NG_FLOAT16; }},
      {"x has 2147483648 rows in all", [](auto& l) { l.x.shape[1] = l.out.shape[1] = 1 << 29; }},
      {"down has block (1, 128)", [](auto& l) { l.flat.down.block[0] = 1; }},
      {"the expert stride of out is 520 bytes", [](auto& l) { l.out.strides[0] = 260; }},
      {"out overlaps counts", [](auto& l) { l.counts.data = l.out.data; }},
      {"out overlaps x",
       [](auto& l) {
         l.x.data = l.out.data;
         l.x.strides[0] = 0;
       }},
      {"activation is 3", [](auto& l) { l.args.activation = 3; }},
      {"plan is \"sm90\"", [](auto& l) { l.flat.options.plan = "sm90"; }},
  });
}

}  // namespace
}  // namespace ng::test
