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

void* current_stream(int32_t device) {
  static const StreamShim shim = find_stream_shim();
  void* stream = nullptr;
  if (shim == nullptr || shim(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("this torch has no CUDA stream for " + device_name(device));
  }
  return stream;
}

}  // namespace

void check(ng_status status) {
  if (status == NG_INVALID_ARGUMENT) throw std::invalid_argument(ng_last_error());
  if (status != NG_OK) throw std::runtime_error(ng_last_error());
}

int32_t to_int32(const char* name, int64_t value) {
  if (!std::in_range<int32_t>(value)) refuse(name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

Tensor allocate(const ng_tensor& layout, int32_t device) {
  const int32_t dtype = dtype_of(layout.format);
  const int32_t device_type = device == NG_CPU ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  const ng_tensor stored = as_stored(layout);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(stored.rank, stored.shape, stored.strides, dtype, device_type, device,
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("out of memory: torch could not allocate " + std::to_string(span_bytes(layout)) +
                             " bytes on " + device_name(device));
  }
  return Tensor(handle);
}

Context::Context(int32_t device, size_t workspace_bytes) {
  context_.size = sizeof context_;
  context_.device = device;
  if (device != NG_CPU) context_.stream = current_stream(device);
  if (workspace_bytes > 0) {
    workspace_ = allocate(contiguous(NG_E4M3, {static_cast<int64_t>(workspace_bytes)}), device);
    context_.workspace = workspace_->data_ptr();
    context_.workspace_bytes = workspace_bytes;
  }
}

}  // namespace ng::binding
