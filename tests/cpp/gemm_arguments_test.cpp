// What ng_gemm refuses, and the unusual arguments that it must not.
#include <algorithm>

#include "gemm.hpp"

namespace ng::test {
namespace {

template <Grouping Kind>
struct Grouped : Gemm {
  Grouped() : Gemm({.grouping = Kind}) {}
};

struct Int4 : Gemm {
  Int4() : Gemm({.a = {NG_BFLOAT16}, .b = kInt4By128}) {}
};

struct Mxfp4 : Gemm {
  Mxfp4() : Gemm({.b = kMxfp4}) {}
};

TEST(GemmArguments, DenseRefusals) {
  expect_refusals<Gemm>({
      {"args.size is 8", [](auto& g) { g.args.size = 8; }},
      {"b is NULL", [](auto& g) { g.args.b = nullptr; }},
      {"a.scale is NULL", [](auto& g) { g.a.scale = nullptr; }},
      {"out.data is NULL", [](auto& g) { g.out.data = nullptr; }},
      {"a has dtype int4; it must be bfloat16 or float16 or e4m3", [](auto& g) { g.a.format = NG_INT4; }},
      {"b has dtype bfloat16; it must be e4m3 or int4 or e2m1", [](auto& g) { g.b.format = NG_BFLOAT16; }},
      {"out has dtype e4m3", [](auto& g) { g.out.format = NG_E4M3; }},
      {"bias has dtype int32", [](auto& g) { g.args.bias = &g.groups; }},
      {"bias has shape [2]; it must be [N] = [128]",
       [](auto& g) {
         g.groups.format = NG_FLOAT32;
         g.args.bias = &g.groups;
       }},
      {"b has rank 3; it must have rank 2", [](auto& g) { g.b.rank = 3; }},
      {"b has K = 0", [](auto& g) { g.b.shape[1] = 0; }},
      {"b has K = 120; it must be a positive multiple of 16", [](auto& g) { g.b.shape[1] = 120; }},
      {"at most 1048576", [](auto& g) { g.b.shape[1] = (1 << 20) + 16; }},
      {"b has N = 2147483648", [](auto& g) { g.b.shape[0] = int64_t{1} << 31; }},
      {"a has 2147483648 rows", [](auto& g) { g.a.shape[0] = g.out.shape[0] = int64_t{1} << 31; }},
      {"a has shape [2, 64]; it must be [M, K] = [2, 128]", [](auto& g) { g.a.shape[1] = 64; }},
      {"out has shape [2, 127]; it must be [M, N] = [2, 128]", [](auto& g) { g.out.shape[1] = 127; }},
      {"a has block (1, 1)", [](auto& g) { g.a.block[1] = 1; }},
      {"a has block (1, 64)", [](auto& g) { g.a.block[1] = 64; }},
      {"b has block (128, 1)", [](auto& g) { g.b.block[1] = 1; }},
      {"a_scale is set and a is e4m3", [](auto& g) { g.args.a_scale = g.b.scale; }},
      {"the row stride of a is 200 bytes", [](auto& g) { g.a.strides[0] = 200; }},
      {"the last stride of b is 128", [](auto& g) { std::swap(g.b.strides[0], g.b.strides[1]); }},
      {"the last stride of out is 2", [](auto& g) { g.out.strides[1] = 2; }},
      {"out has a stride of -128", [](auto& g) { g.out.strides[0] = -128; }},
      {"out has a stride of 254 bytes", [](auto& g) { g.out.strides[0] = 127; }},
      {"out overlaps a", [](auto& g) { g.a.data = g.out.data; }},
      {"out overlaps b.scale", [](auto& g) { g.b.scale = static_cast<float*>(g.out.data); }},
      {"plan is \"sm90\"", [](auto& g) { g.options.plan = "sm90"; }},
  });
}

TEST(GemmArguments, Int4Refusals) {
  expect_refusals<Int4>({
      {"b has block (1, 16); its int4 block must be (1, 128) or (1, 64) or (1, 32)",
       [](auto& g) { g.b.block[1] = 16; }},
      {"b is int4 g128 and its scale has dtype e8m0; it must be float32 or bfloat16 or float16",
       [](auto& g) { g.b.scale_format = NG_E8M0; }},
      {"b has block (1, -1)", [](auto& g) { g.b.block[1] = NG_WHOLE_AXIS; }},
      {"b has block (128, 128)", [](auto& g) { g.b.block[0] = 128; }},
      {"b has 64 columns; they must be a multiple of its group size, 128",
       [](auto& g) { g.a.shape[1] = g.b.shape[1] = 64; }},
      {"the row stride of b is 129 nibbles", [](auto& g) { g.b.strides[0] = 129; }},
      {"the row stride of b is 144 nibbles", [](auto& g) { g.b.strides[0] = 144; }},
      {"aligned to 16 bytes", [](auto& g) { g.b.data = shifted(g.b.data, 8); }},
      {"b.scale is NULL; an int4 tensor", [](auto& g) { g.b.scale = nullptr; }},
      {"out overlaps b ", [](auto& g) { g.out.data = shifted(g.b.data, 128 * 64 - 2); }},
      {"a_scale is at", [](auto& g) { g.args.a_scale = static_cast<float*>(shifted(g.a.data, 2)); }},
      {"out overlaps a_scale", [](auto& g) { g.args.a_scale = static_cast<float*>(g.out.data); }},
  });
}

TEST(GemmArguments, MxAndScaleDtypeRefusals) {
  expect_refusals<Mxfp4>({
      {"b is MXFP4 and its scale has dtype float32; it must be e8m0", [](auto& g) { g.b.scale_format = 0; }},
      {"b is MXFP4 and its scale has dtype 4294967305; it must be e8m0",
       [](auto& g) { g.b.scale_format += int64_t{1} << 32; }},
      {"b has block (1, 64); its e2m1 block must be (1, 32) or (1, 16)", [](auto& g) { g.b.block[1] = 64; }},
      {"b is NVFP4 and its scale has dtype e8m0; it must be e4m3", [](auto& g) { g.b.block[1] = 16; }},
      {"b has 48 columns; they must be a multiple of its group size, 32",
       [](auto& g) { g.a.shape[1] = g.b.shape[1] = 48; }},
      {"b has dtype e8m0; it must be e4m3 or int4 or e2m1", [](auto& g) { g.b.format = NG_E8M0; }},
      {"out overlaps b.scale", [](auto& g) { g.b.scale = static_cast<float*>(shifted(g.out.data, 511)); }},
  });
  expect_refusals<Gemm>({
      {"b is MXFP8 and its scale has dtype float32; it must be e8m0",
       [](auto& g) { g.b.block[0] = g.b.block[1] = 32; }},
      {"b has block (128, 32); its e4m3 block must be", [](auto& g) { g.b.block[1] = 32; }},
      {"a has block (1, 32); its e4m3 block must be", [](auto& g) { g.a.block[1] = 32; }},
      {"a is FP8 and its scale has dtype bfloat16; it must be float32",
       [](auto& g) { g.a.scale_format = NG_BFLOAT16; }},
      {"it must be aligned to 2 bytes",
       [](auto& g) {
         g.b.scale_format = NG_FLOAT16;
         g.b.scale = static_cast<float*>(shifted(g.b.scale, 1));
       }},
      {"bias has rank 2; it must have rank 1", [](auto& g) { g.args.bias = &g.out; }},
  });
}

TEST(GemmArguments, OutMayStartRightAfterTheLastNarrowScale) {
  Mxfp4 gemm;
  HostTensor buffer(NG_BFLOAT16, {512});
  std::ranges::copy(gemm.b.narrow_scales, buffer.bytes.begin());
  gemm.b.scale = static_cast<float*>(buffer.data);
  gemm.out.data = shifted(buffer.data, 512);
  ASSERT_TRUE(succeeded(gemm.run()));
  EXPECT_EQ(gemm.out.values(), std::vector<double>(256, 128));
}

TEST(GemmArguments, GroupedRefusals) {
  expect_refusals<Grouped<Grouping::kOffsets>>({
      {"offsets and counts are both set", [](auto& g) { g.args.counts = &g.groups; }},
      {"offsets and band_groups are both set", [](auto& g) { g.args.band_groups = &g.groups; }},
      {"b has rank 2; it must have rank 3", [](auto& g) { g.b.rank = 2; }},
      {"bias has shape [1, 128]; it must be [G, N] = [2, 128]",
       [](auto& g) {
         g.groups = HostTensor(NG_FLOAT32, {1, 128});
         g.args.bias = &g.groups;
       }},
      {"b has 0 groups", [](auto& g) { g.b.shape[0] = 0; }},
      {"b has 1025 groups", [](auto& g) { g.b.shape[0] = 1025; }},
      {"offsets has shape [2]; it must be [G + 1] = [3]", [](auto& g) { g.groups.shape[0] = 2; }},
      {"offsets has dtype float32", [](auto& g) { g.groups.format = NG_FLOAT32; }},
      {"offsets.data is NULL", [](auto& g) { g.groups.data = nullptr; }},
      {"out overlaps offsets", [](auto& g) { g.groups.data = g.out.data; }},
  });
  expect_refusals<Grouped<Grouping::kBands>>({
      {"counts and band_groups are both set", [](auto& g) { g.args.counts = &g.groups; }},
      {"band_groups has shape [2]; it must be [ceil(M / 128)] = [1]", [](auto& g) { g.groups.shape[0] = 2; }},
  });
  expect_refusals<Grouped<Grouping::kCounts>>({
      {"a has rank 2; it must have rank 3", [](auto& g) { g.a.rank = 2; }},
      {"a has shape [1, 2, 128]; it must be [G, C, K] = [2, 2, 128]", [](auto& g) { g.a.shape[0] = 1; }},
      {"out has shape [2, 1, 128]", [](auto& g) { g.out.shape[1] = 1; }},
      {"counts has shape [1]; it must be [G] = [2]", [](auto& g) { g.groups.shape[0] = 1; }},
      {"a has 2147483648 rows in all", [](auto& g) { g.a.shape[1] = g.out.shape[1] = 1 << 30; }},
  });
}

TEST(GemmArguments, BadWorkspacesAreRefused) {
  const Gemm gemm;
  ng_context context = cpu_context();
  EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "workspace_bytes is 0; this call needs"));
  context.workspace = gemm.b.data;
  context.workspace_bytes = gemm.b.bytes.size();
  EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "workspace overlaps b"));
}

TEST(GemmArguments, OutMayStartRightAfterTheLastNibble) {
  Int4 gemm;
  HostTensor buffer(NG_BFLOAT16, {128 * 32 + 256});
  std::ranges::copy(gemm.b.bytes, buffer.bytes.begin());
  gemm.b.data = buffer.data;
  gemm.out.data = shifted(buffer.data, 128 * 64);
  ASSERT_TRUE(succeeded(gemm.run()));
  EXPECT_EQ(gemm.out.values(), std::vector<double>(256, 128));
}

TEST(GemmArguments, EmptyCallsNeedNoDataOrWorkspaceButStillCheckOptions) {
  for (const Grouping grouping : kGroupings) {
    for (const auto& [m, n] : {std::pair{0, 128}, {2, 0}}) {
      Gemm gemm({.m = m, .n = n, .grouping = grouping});
      for (HostTensor* tensor : {&gemm.a, &gemm.b, &gemm.groups}) tensor->data = tensor->scale = nullptr;
      const ng_context context = cpu_context();
      EXPECT_TRUE(succeeded(ng_gemm(&gemm.args, &context)));
      gemm.options.plan = "sm90";
      EXPECT_TRUE(refused(gemm.run(), "plan is \"sm90\""));
    }
  }
}

TEST(GemmArguments, QueriesNeedNoData) {
  Int4 gemm;
  for (HostTensor* tensor : {&gemm.a, &gemm.b, &gemm.out}) tensor->data = tensor->scale = nullptr;
  size_t bytes = 0;
  EXPECT_TRUE(succeeded(ng_gemm_workspace(&gemm.args, NG_CPU, &bytes)));
  EXPECT_GT(bytes, 0U);
  gemm.options.plan = "cpu portable";
  EXPECT_EQ(gemm.plans().at(0), "cpu portable");
}

}  // namespace
}  // namespace ng::test
