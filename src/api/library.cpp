// Entry points about the library and its devices.
#include "api/boundary.hpp"

const char* ng_version() { return NG_VERSION; }

ng_status ng_init(int32_t device) {
  return ng::api::guarded([&] { ng::api::backend_for(device); });
}

ng_status ng_describe_device(int32_t device, const char** text) {
  using namespace ng::api;
  return guarded([&] { result_slot(text, "text") = keep_text(backend_for(device).describe()); });
}
