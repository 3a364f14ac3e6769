#include "api/boundary.hpp"

#include <array>
#include <cstdio>

namespace ng::api {
namespace {

// A fixed buffer, so that reporting an error cannot fail.
thread_local std::array<char, 2048> last_error{};
thread_local std::string last_text;

}  // namespace

ng_status record_failure(ng_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

const char* keep_lines(const std::vector<std::string>& lines) {
  last_text.clear();
  for (const std::string& line : lines) last_text += last_text.empty() ? line : "\n" + line;
  return last_text.c_str();
}

Context read_context(const ng_context* context) {
  const ng_context given = read_sized(context, "context");
  require(given.workspace != nullptr || given.workspace_bytes == 0,
          "workspace is NULL but workspace_bytes is ", given.workspace_bytes,
          "; a NULL workspace must have 0 bytes");
  require(reinterpret_cast<uintptr_t>(given.workspace) % 16 == 0, "workspace is at ", given.workspace,
          "; it must be aligned to 16 bytes");
  return {given.device,          {given.stream}, given.workspace,
          given.workspace_bytes, given.allocate, given.allocator};
}

const Backend& backend_for(int32_t device) {
  if (device == NG_CPU) return cpu_backend();
  require(device >= 0, "device is ", device, "; it must be NG_CPU (-1) or the number of a CUDA device");
#ifdef NG_WITH_CUDA
  return cuda_backend(device);
#else
  fail(NG_UNSUPPORTED_DEVICE, "device is CUDA device ", device,
       ", but this build of narrowgauge is CPU-only; rebuild it with nvcc 12.9 or later");
#endif
}

}  // namespace ng::api

const char* ng_last_error() { return ng::api::last_error.data(); }

const char* ng_version() { return NG_VERSION; }

ng_status ng_init(int32_t device) {
  return ng::api::guarded([&] { ng::api::backend_for(device); });
}

ng_status ng_describe_device(int32_t device, const char** text) {
  using namespace ng::api;
  return guarded([&] { result_slot(text, "text") = keep_lines({backend_for(device).describe()}); });
}
