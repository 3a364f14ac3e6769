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

// Null on the CPU.
void* current_stream(int32_t device);

// A tensor would cost the host a microsecond more. On a GPU, which must be the current one, it comes from
// torch's caching allocator, and is null if that has no room.
using Memory = std::unique_ptr<void, int32_t (*)(void*)>;
Memory allocate_bytes(size_t bytes, int32_t device);

}  // namespace ng::binding
