// What an op needs from torch besides its tensors: errors and the stream.
#pragma once

#include <cstdint>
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

}  // namespace ng::binding
