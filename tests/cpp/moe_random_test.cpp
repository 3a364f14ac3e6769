// Random layers: accuracy against float64, and bits that depend on nothing they should not.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <random>
#include <thread>

#include "layer.hpp"
#include "model.hpp"

namespace ng::test {
namespace {

// Two chunks of K, ragged blocks, up rows off a block boundary, and more rows for each expert than one task
// takes.
constexpr LayerShape kAwkward{.tokens = 150, .top_k = 3, .experts = 2, .hidden = 560, .intermediate = 144};

void expect_accurate(Layer& layer) {
  std::vector<std::vector<double>> model(layer.shape.tokens);
  for (int64_t token = 0; token < layer.shape.tokens; ++token) model[token] = layer.model_row(token);
  for (const std::string& plan : layer.plans()) {
    layer.options.plan = plan.c_str();
    layer.out.fill(NAN);
    ASSERT_TRUE(succeeded(layer.run()));
    std::vector<double> errors;
    for (int64_t token = 0; token < layer.shape.tokens; ++token) {
      errors.push_back(relative_error(layer.out_row(token), model[token]));
      ASSERT_LE(errors.back(), 1e-1) << plan << ", token " << token;
    }
    std::sort(errors.begin(), errors.end());
    EXPECT_LE(errors[errors.size() / 2], 3e-3) << plan;
  }
  layer.options.plan = nullptr;
}

TEST(RandomMoe, MatchesFloat64OnAnAwkwardShape) {
  Layer layer(kAwkward);
  layer.randomize(1);
  expect_accurate(layer);
}

TEST(RandomMoe, MatchesFloat64OverShapesAndOptions) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(1 + random() % most); };
    Layer layer({up_to(20), up_to(5), up_to(9), 16 * up_to(20), 16 * up_to(20),
                 seed % 2 == 0 ? NG_BFLOAT16 : NG_FLOAT16});
    layer.randomize(seed);
    const float saturating_scale = 0.005F;
    layer.args.activation = static_cast<int32_t>(seed % 3);
    if (up_to(3) == 1) layer.args.limit = 0.75F;
    if (up_to(3) == 1) layer.args.token_scale = &saturating_scale;
    if (up_to(3) == 1) layer.args.hidden_scale = &saturating_scale;
    expect_accurate(layer);
  }
}

TEST(RandomMoe, MatchesFloat64InEveryScheme) {
  const float static_scale = 0.01F;
  for (const auto& [gate_up, down] : {std::pair{kPerRow, kPerRow},
                                      {kPerRow, kPerTensor},
                                      {kPerTensor, kPerRow},
                                      {kPerTensor, kPerTensor},
                                      {kInt4By128, kInt4By128},
                                      {kInt4By64, kInt4By64},
                                      {kInt4By32, kInt4By32},
                                      {kMxfp4, kMxfp4},
                                      {kMxfp8, kMxfp8Squares},
                                      {Encoding{NG_E4M3, 128, 128, NG_E8M0}, kPerBlock}}) {
    const int64_t unit = has_whole_groups(gate_up) ? gate_up.block_cols : 48;
    Layer layer(
        {.tokens = 12, .hidden = 5 * unit, .intermediate = 3 * unit, .gate_up = gate_up, .down = down});
    layer.randomize(7);
    expect_accurate(layer);
    layer.args.token_scale = layer.args.hidden_scale = &static_scale;
    expect_accurate(layer);
  }
}

TEST(RandomMoe, MatchesFloat64WithAnyMixOfExtras) {
  constexpr std::array kEncodings{kPerBlock, kPerRow, kInt4By32, kMxfp4, kMxfp8Squares};
  constexpr int64_t kExperts = 3, kHidden = 160, kIntermediate = 288;
  const float alpha = 1.25F, beta = 0.5F;
  for (unsigned seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto sometimes = [&] { return random() % 3 == 0; };
    const auto activation = static_cast<int32_t>(seed % 6);
    const Encoding& encoding = kEncodings[seed % kEncodings.size()];
    const bool ungated = activation <= NG_RELU2 && sometimes();
    Layer layer({.tokens = 9,
                 .top_k = 3,
                 .experts = kExperts,
                 .hidden = kHidden,
                 .intermediate = kIntermediate,
                 .gate_up = encoding,
                 .ungated = ungated});
    layer.randomize(seed);
    HostTensor up_bias(NG_BFLOAT16, {kExperts, layer.gate_up.shape[1]}),
        down_bias(NG_FLOAT32, {kExperts, kHidden});
    up_bias.randomize(random, 1);
    down_bias.randomize(random, 1);
    down_bias.strides[0] = 1;
    down_bias.strides[1] = kExperts;
    HostTensor scales(NG_FLOAT32, {2 * kExperts});
    scales.assign({0.003, NAN, 0.011, NAN, 0.07, NAN});
    scales.shape[0] = kExperts;
    scales.strides[0] = 2;

    ng_expert_extras& extras = layer.extras;
    layer.args.activation = activation;
    if (activation >= NG_SWIGLU_OAI && sometimes()) extras.alpha = &alpha;
    if (activation >= NG_SWIGLU_OAI && sometimes()) extras.beta = &beta;
    if (!sometimes()) layer.args.limit = 0.75F;
    extras.limit_after = layer.args.limit > 0 && sometimes() ? 1 : 0;
    extras.interleaved = !ungated && encoding.block_rows != 128 && !sometimes() ? 1 : 0;
    extras.weight_on_input = sometimes() ? 1 : 0;
    if (sometimes()) extras.gate_up_bias = &up_bias;
    if (sometimes()) extras.down_bias = &down_bias;
    if (sometimes()) extras.token_scales = &scales;
    if (sometimes()) extras.hidden_scales = &scales;
    expect_accurate(layer);
  }
}

TEST(RandomMoe, WeightOnInputIsIgnoredBesideAnIdThatNamesNoExpert) {
  const float static_scale = 0.004F;
  for (const auto& [format, scale] : {std::pair<ng_format, const float*>{NG_BFLOAT16, nullptr},
                                      {NG_BFLOAT16, &static_scale},
                                      {NG_E4M3, nullptr}}) {
    Layer layer({.tokens = 20, .hidden = 144});
    layer.x = HostTensor(format, {20, 144}, 1, 128);
    layer.randomize(8);
    layer.extras.weight_on_input = 1;
    layer.args.token_scale = scale;
    for (int64_t slot = 0; slot < layer.ids.count(); slot += 3) {
      layer.ids.set(slot, -1);
      layer.weights.set(slot, NAN);
    }
    expect_accurate(layer);
  }
}

TEST(RandomMoe, UsesE4m3TokensAsGiven) {
  for (const int64_t block_rows : {1, 128, NG_WHOLE_AXIS}) {
    for (const int64_t block_cols : {128, NG_WHOLE_AXIS}) {
      Layer layer({.tokens = 131, .hidden = 144, .intermediate = 32});
      layer.x = HostTensor(NG_E4M3, {131, 144}, block_rows, block_cols);
      layer.randomize(2);
      for (size_t i = 0; i < layer.x.scales.size(); ++i)
        layer.x.scales[i] = 0.3F * static_cast<float>(1 + i % 5);
      expect_accurate(layer);
    }
  }
}

TEST(RandomMoe, BitsDoNotDependOnTheBatch) {
  Layer layer(kAwkward);
  layer.randomize(3);
  for (const std::string& plan : layer.plans()) {
    layer.options.plan = plan.c_str();
    std::vector<double> in_full_batch;
    for (const int64_t tokens : {150, 33, 5, 2, 1}) {
      for (HostTensor* tensor : {&layer.x, &layer.weights, &layer.ids, &layer.out}) tensor->shape[0] = tokens;
      layer.out.fill(NAN);
      ASSERT_TRUE(succeeded(layer.run()));
      if (in_full_batch.empty()) in_full_batch = layer.out.values();
      for (int64_t i = 0; i < tokens * kAwkward.hidden; ++i) {
        ASSERT_EQ(layer.out.get(i), in_full_batch[i]) << plan << ", " << tokens << " tokens";
      }
    }
  }
}

TEST(RandomMoe, BitsDoNotDependOnThreadsOrRoundingMode) {
  Layer layer(kAwkward);
  layer.randomize(4);
  ASSERT_TRUE(succeeded(layer.run()));
  const Bytes expected = layer.out.bytes;
  for (const int threads : {1, 2, 0}) {
    layer.options.max_sms = threads;
    layer.out.fill(NAN);
    std::fesetround(FE_UPWARD);
    EXPECT_TRUE(succeeded(layer.run()));
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(layer.out.bytes, expected) << threads << " threads";
  }
}

TEST(RandomMoe, CallersMayRunAtOnce) {
  const auto run_layer = [](Bytes& result) {
    Layer layer(kAwkward);
    layer.randomize(5);
    for (int repeat = 0; repeat < 5; ++repeat) EXPECT_TRUE(succeeded(layer.run()));
    result = layer.out.bytes;
  };
  Bytes alone;
  run_layer(alone);
  std::vector<Bytes> results(3);
  std::vector<std::thread> callers;
  callers.reserve(results.size());
  for (Bytes& result : results) callers.emplace_back(run_layer, std::ref(result));
  for (std::thread& caller : callers) caller.join();
  for (const Bytes& result : results) EXPECT_EQ(result, alone);
}

TEST(RandomMoe, OutMayBeXAndAdd) {
  Layer layer({.tokens = 40, .hidden = 272});
  layer.randomize(6);
  layer.args.add = &layer.x;
  const Bytes tokens = layer.x.bytes;
  for (const std::string& plan : layer.plans()) {
    layer.options.plan = plan.c_str();
    std::copy(tokens.begin(), tokens.end(), layer.x.bytes.begin());
    layer.args.out = &layer.out;
    ASSERT_TRUE(succeeded(layer.run()));
    layer.args.out = &layer.x;
    ASSERT_TRUE(succeeded(layer.run()));
    EXPECT_EQ(layer.x.bytes, layer.out.bytes) << plan;
  }
}

}  // namespace
}  // namespace ng::test
