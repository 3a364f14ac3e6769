// What ng_moe refuses, and the unusual arguments that it must not.
#include <cmath>
#include <cstring>

#include "layer.hpp"

namespace ng::test {
namespace {

const std::initializer_list<Refusal<Layer>> kRefusals{
    {"args.size is 8", [](Layer& l) { l.args.size = 8; }},
    {"x.size is 0", [](Layer& l) { l.x.size = 0; }},
    {"options.size is 4", [](Layer& l) { l.options.size = 4; }},
    {"down is NULL", [](Layer& l) { l.args.down = nullptr; }},
    {"ids.data is NULL", [](Layer& l) { l.ids.data = nullptr; }},
    {"gate_up.scale is NULL", [](Layer& l) { l.gate_up.scale = nullptr; }},
    {"x has dtype float32; it must be bfloat16 or float16 or e4m3",
     [](Layer& l) { l.x.format = NG_FLOAT32; }},
    {"ids has dtype 99", [](Layer& l) { l.ids.format = 99; }},
    {"out has dtype bfloat16; it must be float16", [](Layer& l) { l.x.format = NG_FLOAT16; }},
    {"add has dtype float32", [](Layer& l) { l.args.add = &l.weights; }},
    {"x has rank 7; it must have rank 2", [](Layer& l) { l.x.rank = 7; }},
    {"expert_map has rank 2", [](Layer& l) { l.args.expert_map = &l.ids; }},
    {"x has an axis of length -2", [](Layer& l) { l.x.shape[0] = -2; }},
    {"at most 2^54 elements", [](Layer& l) { l.x.shape[0] = INT64_MAX; }},
    {"x.strides holds", [](Layer& l) { l.x.strides[0] = INT64_MIN; }},
    {"down has 0 experts", [](Layer& l) { l.down.shape[0] = 0; }},
    {"down has 1025 experts", [](Layer& l) { l.down.shape[0] = 1025; }},
    {"H = 120; it must be a positive multiple of 16", [](Layer& l) { l.down.shape[1] = 120; }},
    {"I = 8", [](Layer& l) { l.down.shape[2] = 8; }},
    {"gate_up has shape [4, 128, 128]; it must be [E, 2I, H] = [4, 256, 128]",
     [](Layer& l) { l.gate_up.shape[1] = 128; }},
    {"x has shape [2, 64]", [](Layer& l) { l.x.shape[1] = 64; }},
    {"ids has shape [1, 2]", [](Layer& l) { l.ids.shape[0] = 1; }},
    {"weights has shape [2, 1]", [](Layer& l) { l.weights.shape[1] = 1; }},
    {"out has shape [1, 128]", [](Layer& l) { l.out.shape[0] = 1; }},
    {"top_k = 0", [](Layer& l) { l.ids.shape[1] = 0; }},
    {"top_k = 33", [](Layer& l) { l.ids.shape[1] = 33; }},
    {"T x top_k must be below 2^31", [](Layer& l) { l.x.shape[0] = int64_t{1} << 30; }},
    {"down has block (64, 128)", [](Layer& l) { l.down.block[0] = 64; }},
    {"must have 128 x 128 blocks", [](Layer& l) { l.down.block[0] = 1; }},
    {"gate_up has block (-1, 128)", [](Layer& l) { l.gate_up.block[0] = NG_WHOLE_AXIS; }},
    {"gate_up has block (128, -1)", [](Layer& l) { l.gate_up.block[1] = NG_WHOLE_AXIS; }},
    {"down has block (-1, -1) and gate_up has block (128, 128)",
     [](Layer& l) { l.down.block[0] = l.down.block[1] = NG_WHOLE_AXIS; }},
    {"down has dtype int4; it must have gate_up's dtype, e4m3",
     [](Layer& l) {
       l.down = HostTensor(kInt4By128, {4, 128, 128});
     }},
    {"down has block (1, 64) and gate_up has block (1, 128)",
     [](Layer& l) {
       l.gate_up = HostTensor(kInt4By128, {4, 256, 128});
       l.down = HostTensor(kInt4By64, {4, 128, 128});
     }},
    {"x has block (1, 1)",
     [](Layer& l) {
       l.x = HostTensor(NG_E4M3, {2, 128}, 1, 1);
     }},
    {"token_scale is set and x is e4m3",
     [](Layer& l) {
       l.x = HostTensor(NG_E4M3, {2, 128});
       l.args.token_scale = l.down.scale;
     }},
    {"the last stride of x is 2", [](Layer& l) { l.x.strides[1] = 2; }},
    {"the row stride of x is 200 bytes", [](Layer& l) { l.x.strides[0] = 100; }},
    {"the row stride of down is -128 bytes", [](Layer& l) { l.down.strides[1] = -128; }},
    {"the expert stride of gate_up is 8 bytes", [](Layer& l) { l.gate_up.strides[0] = 8; }},
    {"aligned to 16 bytes", [](Layer& l) { l.x.data = shifted(l.x.data, 2); }},
    {"aligned to 4 bytes", [](Layer& l) { l.ids.data = shifted(l.ids.data, 2); }},
    {"out has a stride of 0 bytes", [](Layer& l) { l.out.strides[0] = 0; }},
    {"out has a stride of 128 bytes", [](Layer& l) { l.out.strides[0] = 64; }},
    {"out overlaps x", [](Layer& l) { l.x.data = shifted(l.out.data, 16); }},
    {"out overlaps x",
     [](Layer& l) {
       l.x.data = l.out.data;
       l.x.strides[0] = 0;
     }},
    {"out overlaps ids", [](Layer& l) { l.ids.data = shifted(l.out.data, 508); }},
    {"out overlaps down.scale", [](Layer& l) { l.down.scale = static_cast<float*>(l.out.data); }},
    {"out overlaps hidden_scale", [](Layer& l) { l.args.hidden_scale = static_cast<float*>(l.out.data); }},
    {"activation is 3", [](Layer& l) { l.args.activation = 3; }},
    {"limit is -1", [](Layer& l) { l.args.limit = -1; }},
    {"limit is nan", [](Layer& l) { l.args.limit = NAN; }},
    {"max_sms is -1", [](Layer& l) { l.options.max_sms = -1; }},
    {"expected_rows is -1", [](Layer& l) { l.options.expected_rows = -1; }},
    {"plan is \"sm90\"; on this CPU it must be one of \"cpu", [](Layer& l) { l.options.plan = "sm90"; }},
    {"plan is \"\"", [](Layer& l) { l.options.plan = ""; }},
};

TEST(MoeArguments, RefusalsSayWhyAndWriteNothing) { expect_refusals(kRefusals); }

TEST(MoeArguments, BadContextsAreRefused) {
  Layer layer;
  const Bytes before = layer.out.bytes;
  size_t needed = 0;
  ASSERT_TRUE(succeeded(ng_moe_workspace(&layer.args, NG_CPU, &needed)));
  Bytes memory(needed + 16);
  const auto run = [&](int32_t device, void* workspace, size_t bytes) {
    const ng_context context{sizeof(ng_context), device, nullptr, workspace, bytes};
    return ng_moe(&layer.args, &context);
  };
  EXPECT_TRUE(refused(ng_moe(&layer.args, nullptr), "context is NULL"));
  EXPECT_TRUE(refused(run(-2, memory.data(), needed), "device is -2"));
  EXPECT_TRUE(refused(run(NG_CPU, memory.data(), needed - 1), "this call needs " + std::to_string(needed)));
  EXPECT_TRUE(refused(run(NG_CPU, nullptr, needed), "workspace is NULL"));
  EXPECT_TRUE(refused(run(NG_CPU, &memory[8], needed), "aligned to 16 bytes"));
  EXPECT_TRUE(refused(run(NG_CPU, layer.out.data, needed), "out overlaps workspace"));
  EXPECT_TRUE(refused(run(NG_CPU, layer.down.data, needed), "workspace overlaps down"));
  EXPECT_EQ(layer.out.bytes, before);
}

TEST(MoeArguments, InterleavedSlicesOfOneBufferAreAccepted) {
  Layer layer({.tokens = 3});
  HostTensor buffer(NG_BFLOAT16, {3, 256});
  buffer.fill(1);
  layer.x.data = buffer.data;
  layer.out.data = shifted(buffer.data, 256);
  layer.x.strides[0] = layer.out.strides[0] = 256;
  ASSERT_TRUE(succeeded(layer.run()));
  for (int64_t i = 0; i < buffer.count(); ++i) ASSERT_EQ(buffer.get(i), i % 256 < 128 ? 1 : 1.5);
}

TEST(MoeArguments, StridesOfAxesOfLengthOneAreIgnored) {
  Layer layer({.tokens = 1});
  layer.x.strides[0] = 3;
  layer.out.strides[0] = INT64_MIN;
  ASSERT_TRUE(succeeded(layer.run()));
  EXPECT_EQ(layer.out.values(), std::vector<double>(128, 1.5));
}

TEST(MoeArguments, QueriesNeedNoData) {
  Layer layer;
  for (HostTensor* tensor : {&layer.x, &layer.gate_up, &layer.down, &layer.weights, &layer.ids, &layer.out}) {
    tensor->data = tensor->scale = nullptr;
  }
  const std::vector<std::string> plans = layer.plans();
  ASSERT_GE(plans.size(), 2U);
  for (const std::string& plan : plans) {
    EXPECT_TRUE(plan.starts_with("cpu"));
    layer.options.plan = plan.c_str();
    EXPECT_EQ(layer.plans().front(), plan);
  }
  EXPECT_TRUE(refused(ng_moe_workspace(&layer.args, NG_CPU, nullptr), "bytes is NULL"));
  EXPECT_TRUE(refused(ng_moe_plans(&layer.args, NG_CPU, nullptr), "text is NULL"));
}

TEST(MoeArguments, StructsFromALaterReleaseWorkUntilTheyUseANewField) {
  Layer layer;
  struct {
    ng_options known;
    int64_t added;
  } grown;
  std::memset(&grown, 0, sizeof(grown));
  grown.known.size = sizeof(grown);
  layer.args.options = &grown.known;
  EXPECT_TRUE(succeeded(layer.run()));
  grown.added = int64_t{1} << 56;
  EXPECT_TRUE(refused(layer.run(), "a field that this release does not know"));
  grown.known.size = SIZE_MAX;
  EXPECT_TRUE(refused(layer.run(), "it must be the size of the struct"));
}

}  // namespace
}  // namespace ng::test
