#include "cuda/runtime/launch.hpp"

#include <cudaTypedefs.h>

#include <optional>
#include <type_traits>
#include <utility>

#include "cuda/runtime/driver.hpp"

namespace ng::gpu {
namespace {

struct Node {
  cuuint64_t capture = 0;
  CUgraphNode handle = nullptr;

  bool operator==(const Node&) const = default;
};

// While a stream is captured, the node that its next kernel will follow, if there is just one.
std::optional<Node> last_node(Stream stream) {
  static const auto capture_info =
      driver_function<std::remove_pointer_t<PFN_cuStreamGetCaptureInfo_v11030>>("cuStreamGetCaptureInfo");
  CUstreamCaptureStatus status{};
  cuuint64_t capture = 0;
  const CUgraphNode* nodes = nullptr;
  size_t count = 0;
  const CUresult result =
      capture_info(static_cast<CUstream>(stream.handle), &status, &capture, nullptr, &nodes, &count);
  if (result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1) return std::nullopt;
  return Node{capture, nodes[0]};
}

thread_local bool waits_for_others = false, is_first = false;

// The last kernel that this thread captured, unless it leaves SMs to other streams. It cannot run before
// others' work has ended, so nor can a kernel that starts early behind it.
thread_local std::optional<Node> own_node;

}  // namespace

void begin_call(bool starts_early) {
  waits_for_others = !starts_early;
  is_first = true;
}

void launch(const void* kernel, const Grid& grid, Stream stream, const void* params) {
  Grid allowed = grid;
  if (std::exchange(is_first, false) && waits_for_others)
    allowed.starts_early &= own_node && own_node == last_node(stream);
  with_config(allowed, stream, [&](const cudaLaunchConfig_t& config) {
    check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(&params)), "launch a kernel");
  });
  if (waits_for_others) own_node = grid.starts_early ? last_node(stream) : std::nullopt;
}

}  // namespace ng::gpu
