#include "tensors.hpp"

#include <algorithm>
#include <cctype>
#include <vector>

#include "core/footprint.hpp"
#include "core/formats.hpp"
#include "runtime.hpp"

namespace ng::binding {
namespace {

// What torch stores a dtype as.
int32_t torch_dtype(int32_t dtype) {
  switch (static_cast<ng_format>(dtype)) {
    case NG_FLOAT32:
      return aoti_torch_dtype_float32();
    case NG_BFLOAT16:
      return aoti_torch_dtype_bfloat16();
    case NG_FLOAT16:
      return aoti_torch_dtype_float16();
    case NG_E4M3:
      return aoti_torch_dtype_float8_e4m3fn();
    case NG_INT32:
      return aoti_torch_dtype_int32();
    case NG_INT64:
      return aoti_torch_dtype_int64();
    case NG_INT4:
    case NG_INT8:
      return aoti_torch_dtype_int8();
    case NG_E2M1:
      return aoti_torch_dtype_uint8();
    case NG_E8M0:
      return torch_dtype_float8_e8m0fnu();
  }
  refuse("a dtype is ", dtype, "; it must be one of the C ABI's");
}

template <class Value>
Value ask(AOTITorchError (*getter)(AtenTensorHandle, Value*), const Tensor& tensor) {
  Value value{};
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

ng_format dtype_of(const char* name, const Tensor& tensor, int32_t stored,
                   std::optional<ng_format> declared) {
  if (declared) {
    if (torch_dtype(*declared) == stored) return *declared;
    if (*declared == NG_E2M1 && stored == torch_dtype_float4_e2m1fn_x2()) return NG_E2M1;
    refuse(name, " has dtype ", dtype_name(tensor), "; it must hold ", info_of(*declared).name);
  }
  static const auto known = [] {
    std::vector<std::pair<ng_format, int32_t>> pairs;
    for (const ng_format dtype : {NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16, NG_E4M3, NG_INT32, NG_INT64, NG_E8M0})
      pairs.emplace_back(dtype, torch_dtype(dtype));
    return pairs;
  }();
  for (const auto& [dtype, code] : known) {
    if (code == stored) return dtype;
  }
  refuse(name, " has dtype ", dtype_name(tensor),
         "; values must be float32, bfloat16, float16 or float8_e4m3fn, and indices int32 or int64");
}

struct Layout {
  std::span<const int64_t> shape;
  const int64_t* strides;
};

// Refuses a tensor whose elements are not all in its storage. Each question to torch costs, so none is
// repeated.
Layout layout_of(const char* name, const Tensor& tensor, int32_t dtype) {
  static const int32_t strided = aoti_torch_layout_strided();
  if (ask(aoti_torch_get_layout, tensor) != strided)
    refuse(name, " has a sparse or mkldnn layout; it must be torch.strided");
  const Layout layout{{ask(aoti_torch_get_sizes, tensor), static_cast<size_t>(tensor.dim())},
                      ask(aoti_torch_get_strides, tensor)};
  int64_t last = ask(aoti_torch_get_storage_offset, tensor);
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] == 0) return layout;
    last += (layout.shape[axis] - 1) * layout.strides[axis];
  }
  const auto needed = (last + 1) * static_cast<int64_t>(aoti_torch_dtype_element_size(dtype));
  if (const int64_t held = ask(aoti_torch_get_storage_size, tensor); held < needed) {
    refuse(name, " has a storage of ", held, " bytes, which was freed or shrunk; it must have ", needed);
  }
  return layout;
}

ng_tensor view_as(const char* name, const Tensor& tensor, int32_t stored, ng_format dtype) {
  ng_tensor view{};
  view.size = sizeof view;
  view.format = dtype;
  const auto [shape, strides] = layout_of(name, tensor, stored);
  if (shape.size() > NG_MAX_RANK) refuse(name, " has ", shape.size(), " axes; the limit is ", NG_MAX_RANK);
  view.data = tensor.data_ptr();
  view.rank = static_cast<int32_t>(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = strides[axis];
  }
  // The inverse of as_stored. The last stride stays as it is: anything but 1 is refused by the C ABI.
  if (const int bits = info_of(dtype).bits; bits < 8) {
    for (int axis = 0; axis < view.rank; ++axis)
      (axis == view.rank - 1 ? view.shape : view.strides)[axis] *= 8 / bits;
  }
  return view;
}

Tensor alias(const Tensor& tensor, std::span<const int64_t> shape, const int64_t* strides) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), std::ssize(shape), shape.data(), strides, 0, &handle));
  return Tensor(handle);
}

void fill_strides(std::span<const int64_t> shape, int64_t* strides) {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
}

}  // namespace

int32_t device_of(const char* name, const Tensor& tensor) {
  if (tensor.is_cuda()) return tensor.get_device_index();
  if (!tensor.is_cpu()) refuse(name, " is on neither the CPU nor a CUDA device; it must be on one of them");
  return NG_CPU;
}

std::string device_name(int32_t device) {
  return device == NG_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

// As Python spells it. Tensor::scalar_type would throw for the dtypes that the stable ABI lacks, such as
// qint8.
std::string dtype_name(const Tensor& tensor) {
  // torch's first dtypes have C's names for them.
  constexpr std::array kFirst{"uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"};
  const int32_t code = ask(aoti_torch_get_dtype, tensor);
  if (code < std::ssize(kFirst)) return kFirst.at(code);
  std::string name = torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(code));
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

std::string shape_text(const ng_tensor& tensor) {
  std::string text = "[";
  for (int axis = 0; axis < tensor.rank; ++axis) text += concat(axis > 0 ? ", " : "", tensor.shape[axis]);
  return text + "]";
}

void require_memory(const char* name, const Tensor& tensor) {
  layout_of(name, tensor, ask(aoti_torch_get_dtype, tensor));
}

ng_tensor view_of(const char* name, const Tensor& tensor, std::optional<ng_format> dtype) {
  const int32_t stored = ask(aoti_torch_get_dtype, tensor);
  return view_as(name, tensor, stored, dtype_of(name, tensor, stored, dtype));
}

ng_tensor view_of_bools(const char* name, const Tensor& tensor) {
  const int32_t stored = ask(aoti_torch_get_dtype, tensor);
  if (stored != aoti_torch_dtype_bool()) refuse(name, " has dtype ", dtype_name(tensor), "; it must be bool");
  return view_as(name, tensor, stored, NG_INT8);
}

ng_tensor contiguous(int32_t dtype, std::initializer_list<int64_t> shape) {
  ng_tensor tensor{};
  for (const int64_t length : shape) tensor.shape[tensor.rank++] = length;
  return result_like(tensor, dtype);
}

ng_tensor contiguous_like(ng_tensor tensor) {
  tensor.data = nullptr;
  fill_strides(std::span(tensor.shape).first(tensor.rank), tensor.strides);
  return tensor;
}

ng_tensor result_like(const ng_tensor& shape, int32_t dtype) {
  ng_tensor tensor{sizeof tensor, nullptr, dtype, shape.rank, {}, {}, nullptr, {}, {}, 0, nullptr, nullptr};
  std::ranges::copy(shape.shape, tensor.shape);
  return contiguous_like(tensor);
}

ng_tensor scale_layout(ng_tensor data, Block block, ng_format dtype) {
  data.scale_format = dtype;
  std::ranges::copy(block, data.block);
  return contiguous_like(scales_of(data));
}

Tensor allocate(ng_tensor& layout, int32_t device) {
  const int32_t device_type = device == NG_CPU ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  const ng_tensor stored = as_stored(layout);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(stored.rank, stored.shape, stored.strides, torch_dtype(layout.format),
                               device_type, device, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(concat("out of memory: torch could not allocate ", shape_text(layout), " ",
                                    info_of(static_cast<ng_format>(layout.format)).name, " on ",
                                    device_name(device)));
  }
  Tensor tensor(handle);
  layout.data = tensor.data_ptr();
  return tensor;
}

Tensor reinterpret(const Tensor& tensor, std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size());
  fill_strides(shape, strides.data());
  return alias(tensor, shape, strides.data());
}

void copy(const Tensor& from, const Tensor& to) {
  // Like a kernel, this may write to an inference tensor in any mode. torch allows that only through an
  // alias.
  const Tensor target = alias(to, to.sizes(), to.strides().data());
  // The ops are not differentiable, so their copies must not be recorded either.
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = aoti_torch_copy_(target.get(), from.get(), /*non_blocking=*/1);
  aoti_torch_grad_mode_set_enabled(grad_mode);
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("torch could not copy a strided tensor");
}

}  // namespace ng::binding
