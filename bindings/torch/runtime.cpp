#include "runtime.hpp"

#include <dlfcn.h>

#include <string>
#include <utility>

#include "tensors.hpp"

namespace ng::binding {
namespace {

using StreamShim = AOTITorchError (*)(int32_t device, void** stream);

// Only CUDA builds of torch have this shim, so linking to it would stop the others from loading the ops.
StreamShim find_stream_shim() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
  return reinterpret_cast<StreamShim>(symbol);
}

}  // namespace

void check(ng_status status, const char* note) {
  if (status == NG_INVALID_ARGUMENT) refuse(ng_last_error(), note);
  if (status != NG_OK) throw std::runtime_error(ng_last_error());
}

int32_t to_int32(const char* name, int64_t value) {
  if (!std::in_range<int32_t>(value)) refuse(name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

void* current_stream(int32_t device) {
  if (device == NG_CPU) return nullptr;
  static const StreamShim shim = find_stream_shim();
  void* stream = nullptr;
  if (shim == nullptr || shim(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("this torch has no CUDA stream for " + device_name(device));
  }
  return stream;
}

}  // namespace ng::binding
