// A successful call allocates nothing. Replacing operator new in the test program makes that visible.
#include <atomic>
#include <cstdlib>
#include <new>

#include "gemm.hpp"
#include "layer.hpp"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

// Not inlined, so that the compiler does not see malloc paired with delete. The nothrow form is replaced too,
// since AddressSanitizer has its own, whose memory may not go to free.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
[[gnu::noinline]] void* operator new(size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace ng::test {
namespace {

template <class Args>
void expect_no_allocation(const Args& args, ng_status (*query)(const Args*, int32_t, size_t*),
                          ng_status (*call)(const Args*, const ng_context*)) {
  Bytes workspace(size_t{1} << 20);
  ng_context context = cpu_context();
  context.workspace = workspace.data();
  ASSERT_TRUE(succeeded(ng_init(NG_CPU)));
  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  const ng_status answer = query(&args, NG_CPU, &context.workspace_bytes);
  ASSERT_LE(context.workspace_bytes, workspace.size());
  const ng_status status = call(&args, &context);
  EXPECT_EQ(allocations, before);
  EXPECT_TRUE(succeeded(answer));
  EXPECT_TRUE(succeeded(status));
}

TEST(Allocation, NoneInLayersOrGemms) {
  for (const Encoding& weights : {kPerBlock, kInt4By64}) {
    expect_no_allocation(Layer({.tokens = 64, .gate_up = weights}).args, ng_moe_workspace, ng_moe);
    expect_no_allocation(MaskedLayer({.tokens = 64, .gate_up = weights}).args, ng_masked_moe_workspace,
                         ng_masked_moe);
    for (const Grouping grouping : kGroupings) {
      const Gemm gemm({.m = 64, .a = {NG_BFLOAT16}, .b = weights, .grouping = grouping});
      expect_no_allocation(gemm.args, ng_gemm_workspace, ng_gemm);
    }
  }
}

TEST(Allocation, NoneInQuantizeOrActAndMul) {
  const HostTensor x(NG_BFLOAT16, {256, 512});
  const HostTensor nibbles(kInt4By128, {256, 512});
  const HostTensor hidden(kPerGroup, {256, 256});
  expect_no_allocation({.size = sizeof(ng_quantize_args), .x = &x, .out = &nibbles}, ng_quantize_workspace,
                       ng_quantize);
  expect_no_allocation({.size = sizeof(ng_act_and_mul_args), .gate_up = &x, .out = &hidden},
                       ng_act_and_mul_workspace, ng_act_and_mul);
}

}  // namespace
}  // namespace ng::test
