#include "runtime.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

#include <string>
#include <utility>

#include "tensors.hpp"

namespace ng::binding {
namespace {

// Only CUDA builds of torch have these, so linking to them would stop the others from loading the ops.
template <class Function>
Function* cuda_shim(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = dlsym(library != nullptr ? library : RTLD_DEFAULT, name);
  if (symbol == nullptr)
    throw std::runtime_error(concat("this torch lacks ", name, "; it must be built for CUDA"));
  return reinterpret_cast<Function*>(symbol);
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

void* prepare_stream(int32_t device) {
  if (device == NG_CPU) {
    // torch gives a new thread's OpenMP its limit only when something asks for it there.
    uint32_t threads = 0;
    TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
    return nullptr;
  }
  static const auto shim = cuda_shim<AOTITorchError(int32_t, void**)>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  if (shim(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("this torch has no CUDA stream for " + device_name(device));
  }
  return stream;
}

bool is_current_gpu(int32_t device) {
  int32_t current = NG_CPU;
  return device != NG_CPU && aoti_torch_get_current_device_index(&current) == AOTI_TORCH_SUCCESS &&
         current == device;
}

GpuMemory allocate_on_current_gpu(size_t bytes) {
  static const auto allocate =
      cuda_shim<AOTITorchError(uint64_t, void**)>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto release =
      cuda_shim<AOTITorchError(void*)>("aoti_torch_cuda_caching_allocator_raw_delete");
  void* memory = nullptr;
  return {allocate(bytes, &memory) == AOTI_TORCH_SUCCESS ? memory : nullptr, release};
}

}  // namespace ng::binding
