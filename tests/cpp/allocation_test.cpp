// A successful call allocates nothing. Replacing operator new in the test program makes that visible.
#include <atomic>
#include <cstdlib>
#include <new>

#include "layer.hpp"

namespace {
std::atomic<int64_t> allocations = 0;
}  // namespace

// Not inlined, so that the compiler does not see malloc paired with delete.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes == 0 ? 1 : bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace ng::test {
namespace {

TEST(Allocation, NoneInMoeOrItsWorkspaceQuery) {
  Layer layer({.tokens = 64});
  Bytes workspace(size_t{1} << 20);
  ng_context context = cpu_context();
  context.workspace = workspace.data();
  ASSERT_TRUE(succeeded(ng_init(NG_CPU)));
  const int64_t before = allocations;
  ASSERT_GT(before, 0);
  const ng_status query = ng_moe_workspace(&layer.args, NG_CPU, &context.workspace_bytes);
  const ng_status call = ng_moe(&layer.args, &context);
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(query, NG_OK);
  EXPECT_EQ(call, NG_OK);
}

}  // namespace
}  // namespace ng::test
