// What an op needs from torch besides its tensors: errors, the stream and a workspace.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>

#include "core/error.hpp"

namespace ng::binding {

// Python sees std::invalid_argument as ValueError.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

// Throws the C ABI's message: as ValueError, and with `note`, for a bad argument; otherwise as RuntimeError.
void check(ng_status status, const char* note = "");

// Python's integers have 64 bits here, and the C ABI's settings have 32.
int32_t to_int32(const char* name, int64_t value);

// The current stream. On the CPU that is null, and this thread gets torch's number of threads instead.
void* prepare_stream(int32_t device);

// As torch sees it, which is not always as CUDA does.
bool is_current_gpu(int32_t device);

// From torch's caching allocator, for a microsecond less than a tensor. Null if that has no room.
using GpuMemory = std::unique_ptr<void, int32_t (*)(void*)>;
GpuMemory allocate_on_current_gpu(size_t bytes);

}  // namespace ng::binding
