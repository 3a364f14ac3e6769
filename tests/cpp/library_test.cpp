// The calls about the library itself.
#include <string>
#include <thread>

#include "host_tensor.hpp"

namespace ng::test {
namespace {

TEST(Library, HasTheVersionOfItsHeader) {
  EXPECT_EQ(ng_version(), std::to_string(NG_VERSION_MAJOR) + '.' + std::to_string(NG_VERSION_MINOR) + '.' +
                              std::to_string(NG_VERSION_PATCH));
}

TEST(Library, DescribesTheCpu) {
  const char* text = nullptr;
  ASSERT_TRUE(succeeded(ng_init(NG_CPU)));
  ASSERT_TRUE(succeeded(ng_describe_device(NG_CPU, &text)));
  EXPECT_TRUE(std::string(text).starts_with("cpu: ")) << text;
}

TEST(Library, ErrorsBelongToTheirThread) {
  ASSERT_TRUE(refused(ng_init(-2), "device is -2"));
  std::thread([] {
    EXPECT_STREQ(ng_last_error(), "");
    EXPECT_TRUE(refused(ng_init(-3), "device is -3"));
  }).join();
  EXPECT_TRUE(std::string(ng_last_error()).starts_with("device is -2"));
}

#ifndef NG_WITH_CUDA
TEST(Library, CpuOnlyBuildSaysSoWhenAskedForAGpu) {
  EXPECT_EQ(ng_init(0), NG_UNSUPPORTED_DEVICE);
  EXPECT_NE(std::string(ng_last_error()).find("CPU-only"), std::string::npos);
}
#endif

}  // namespace
}  // namespace ng::test
