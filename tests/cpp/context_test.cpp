// ng_context's allocator, and the smaller structs of the first release.
#include <cstring>

#include "api/sized.hpp"
#include "gemm.hpp"
#include "layer.hpp"

namespace ng::test {
namespace {

struct Allocator {
  std::vector<size_t> requests;
  Bytes memory;
  int64_t misalignment = 0;
  bool exhausted = false;

  ng_context context() {
    ng_context result = cpu_context();
    result.allocator = this;
    result.allocate = [](void* allocator, size_t bytes) -> void* {
      auto& self = *static_cast<Allocator*>(allocator);
      self.requests.push_back(bytes);
      self.memory.assign(bytes + self.misalignment, 0xFF);
      return self.exhausted ? nullptr : shifted(self.memory.data(), self.misalignment);
    };
    return result;
  }
};

template <class Args>
size_t needed_by(const Args& args, ng_status (*query)(const Args*, int32_t, size_t*)) {
  size_t bytes = 0;
  EXPECT_TRUE(succeeded(query(&args, NG_CPU, &bytes)));
  return bytes;
}

TEST(Allocate, IsAskedOnceForWhatTheQuerySays) {
  Allocator allocator;
  const ng_context context = allocator.context();
  const Layer layer;
  const Gemm gemm;
  ASSERT_TRUE(succeeded(ng_moe(&layer.args, &context)));
  ASSERT_TRUE(succeeded(ng_gemm(&gemm.args, &context)));
  EXPECT_EQ(allocator.requests,
            (std::vector{needed_by(layer.args, ng_moe_workspace), needed_by(gemm.args, ng_gemm_workspace)}));
  EXPECT_EQ(layer.out.values(), std::vector<double>(256, 1.5));
  EXPECT_EQ(gemm.out.values(), std::vector<double>(256, 128));
}

TEST(Allocate, IsAskedOnlyByAGoodCallWhoseWorkspaceIsTooSmall) {
  Allocator allocator;
  ng_context context = allocator.context();
  const Gemm empty({.m = 0});
  EXPECT_TRUE(succeeded(ng_gemm(&empty.args, &context)));
  Gemm gemm;
  gemm.options.plan = "sm90";
  EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "plan is"));
  gemm.options.plan = nullptr;
  Bytes own(needed_by(gemm.args, ng_gemm_workspace));
  context.workspace = own.data();
  context.workspace_bytes = own.size();
  EXPECT_TRUE(succeeded(ng_gemm(&gemm.args, &context)));
  EXPECT_TRUE(allocator.requests.empty());
  --context.workspace_bytes;
  EXPECT_TRUE(succeeded(ng_gemm(&gemm.args, &context)));
  EXPECT_EQ(allocator.requests, std::vector{own.size()});
}

TEST(Allocate, ThatFailsLeavesTheOutputAlone) {
  Allocator allocator{.misalignment = 8};
  const ng_context context = allocator.context();
  const Gemm gemm;
  const Bytes before = gemm.out.bytes;
  EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "aligned to 16 bytes"));
  allocator.exhausted = true;
  EXPECT_EQ(ng_gemm(&gemm.args, &context), NG_RUNTIME_ERROR);
  EXPECT_TRUE(std::string(ng_last_error()).starts_with("out of memory"));
  EXPECT_EQ(gemm.out.bytes, before);
}

TEST(OlderStructs, AreReadWithZerosForTheRest) {
  constexpr size_t kFirstSize = 40;
  static_assert(offsetof(ng_context, allocate) == kFirstSize);
  const Gemm gemm;
  Bytes workspace(needed_by(gemm.args, ng_gemm_workspace));
  ng_context context{kFirstSize, NG_CPU, nullptr, workspace.data(), workspace.size()};
  std::memset(shifted(&context, kFirstSize), 0xA5, sizeof(context) - kFirstSize);
  EXPECT_TRUE(succeeded(ng_gemm(&gemm.args, &context)));
  EXPECT_EQ(gemm.out.values(), std::vector<double>(256, 128));

  context.workspace_bytes = 0;  // the poison would now be called, if it were read
  for (const size_t size : {kFirstSize, kFirstSize + 4}) {
    context.size = size;
    EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "workspace_bytes is 0; this call needs"));
  }
  context.size = kFirstSize - 8;
  EXPECT_TRUE(refused(ng_gemm(&gemm.args, &context), "context.size is 32"));
}

// Gives a struct its first size, and poisons the fields that it has gained since.
template <class Struct>
void make_older(Struct& given) {
  given.size = api::first_size(given);
  std::memset(shifted(&given, static_cast<int64_t>(given.size)), 0xA5, sizeof(Struct) - given.size);
}

TEST(OlderStructs, HaveFloat32ScalesAndNoExtras) {
  Layer layer;
  make_older(layer.args);
  make_older<ng_tensor>(layer.gate_up);
  ASSERT_TRUE(succeeded(layer.run()));
  EXPECT_EQ(layer.out.values(), std::vector<double>(256, 1.5));

  MaskedLayer masked;
  make_older(masked.args);
  ASSERT_TRUE(succeeded(masked.run()));
  EXPECT_EQ(masked.out.row(3, 1), std::vector<double>(128, 4));

  HostTensor gate_up(NG_FLOAT32, {1, 2});
  const HostTensor out(NG_FLOAT32, {1, 1});
  gate_up.assign({32, 2});
  ng_act_and_mul_args args{.gate_up = &gate_up, .out = &out};
  make_older(args);
  ASSERT_TRUE(succeeded(run_guarded(args, ng_act_and_mul_workspace, ng_act_and_mul)));
  EXPECT_EQ(out.get(0), 64);
}

TEST(OlderStructs, AddNothingAndRankGroupsByTheirTwoBest) {
  Gemm gemm;
  make_older(gemm.args);
  ASSERT_TRUE(succeeded(gemm.run()));
  EXPECT_EQ(gemm.out.values(), std::vector<double>(256, 128));

  HostTensor logits(NG_FLOAT32, {1, 4});
  const HostTensor weights(NG_FLOAT32, {1, 1}), ids(NG_INT32, {1, 1});
  logits.assign({2, -9, 1, 1});
  ng_route_args args{.logits = &logits, .weights = &weights, .ids = &ids, .scoring = NG_SIGMOID, .groups = 2};
  make_older(args);
  const ng_context context = cpu_context();
  ASSERT_TRUE(succeeded(ng_route(&args, &context)));
  EXPECT_EQ(ids.get(0), 2);
}

// A struct that grows leaves this list, and joins the test above.
TEST(OlderStructs, OthersStillHaveTheirFirstSize) {
  const auto unchanged = [](auto... structs) {
    return ((api::first_size(structs) == sizeof(structs)) && ...);
  };
  EXPECT_TRUE(unchanged(ng_options{}, ng_expert_extras{}, ng_quantize_args{}, ng_experts{},
                        ng_sort_pairs_args{}, ng_scatter_rows_args{}, ng_gather_rows_args{}));
}

}  // namespace
}  // namespace ng::test
