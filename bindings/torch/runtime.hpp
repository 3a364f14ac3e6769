// What an op needs from torch besides its tensors: errors, the stream and the workspace.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "narrowgauge.h"

namespace ng::binding {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Python sees std::invalid_argument as ValueError.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Throws the C ABI's message: as ValueError for a bad argument, otherwise as RuntimeError.
void check(ng_status status);

// Python's integers have 64 bits here, and the C ABI's settings have 32.
int32_t to_int32(const char* name, int64_t value);

// An uninitialised tensor from torch's allocator with the format, shape and strides of `layout`.
Tensor allocate(const ng_tensor& layout, int32_t device);

// The current stream of `device`, and a workspace. The caching allocator hands the workspace out again only
// on this stream, so it may be freed while the kernels are still queued.
class Context {
 public:
  Context(int32_t device, size_t workspace_bytes);
  [[nodiscard]] const ng_context* get() const { return &context_; }

 private:
  ng_context context_{};
  OptionalTensor workspace_;
};

}  // namespace ng::binding
