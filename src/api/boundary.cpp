#include "api/boundary.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>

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

const char* keep_text(std::string text) {
  last_text.swap(text);
  return last_text.c_str();
}

const char* keep_lines(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += text.empty() ? line : "\n" + line;
  return keep_text(text);
}

void check_other_size(const void* start, size_t size, size_t known_size, const char* name) {
  constexpr size_t kLargestPlausible = 4096;  // beyond this the field was never set: do not read that far
  require(size >= known_size && size <= kLargestPlausible, name, ".size is ", size,
          "; it must be the size of the struct, ", known_size, " in this release");
  const auto extra = std::span(static_cast<const unsigned char*>(start), size).subspan(known_size);
  require(std::all_of(extra.begin(), extra.end(), [](unsigned char byte) { return byte == 0; }), name,
          ".size is ", size, " and it sets a field that this release does not know; bytes past ", known_size,
          " must be zero");
}

Context read_context(const ng_context* context) {
  const ng_context& given = read_sized(context, "context");
  require(given.workspace != nullptr || given.workspace_bytes == 0,
          "workspace is NULL but workspace_bytes is ", given.workspace_bytes,
          "; a NULL workspace must have 0 bytes");
  require(reinterpret_cast<uintptr_t>(given.workspace) % 16 == 0, "workspace is at ", given.workspace,
          "; it must be aligned to 16 bytes");
  return {given.device, {given.stream}, given.workspace, given.workspace_bytes};
}

Options read_options(const ng_options* options) {
  if (options == nullptr) return {};
  const ng_options& given = read_sized(options, "options");
  require(given.max_sms >= 0, "max_sms is ", given.max_sms, "; it must be positive, or 0 for all");
  require(given.expected_rows >= 0, "expected_rows is ", given.expected_rows,
          "; it must be positive, or 0 if unknown");
  require(given.plan == nullptr || *given.plan != '\0', "plan is \"\"; it must be one of this call's plans");
  return {.batch_invariant = given.batch_invariant != 0,
          .fast_accumulate = given.fast_accumulate != 0,
          .max_sms = given.max_sms,
          .expected_rows = given.expected_rows,
          .plan = given.plan == nullptr ? std::string_view() : std::string_view(given.plan)};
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
