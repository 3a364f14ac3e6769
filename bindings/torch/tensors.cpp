#include "tensors.hpp"

#include <algorithm>
#include <cctype>

namespace ng::binding {
namespace {

struct Format {
  ng_format format;
  int32_t dtype;
};

const std::array<Format, 6>& formats() {
  static const std::array<Format, 6> table{{{NG_FLOAT32, aoti_torch_dtype_float32()},
                                            {NG_BFLOAT16, aoti_torch_dtype_bfloat16()},
                                            {NG_FLOAT16, aoti_torch_dtype_float16()},
                                            {NG_E4M3, aoti_torch_dtype_float8_e4m3fn()},
                                            {NG_INT32, aoti_torch_dtype_int32()},
                                            {NG_INT64, aoti_torch_dtype_int64()}}};
  return table;
}

int32_t dtype_code(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

ng_format format_of(const char* name, const Tensor& tensor) {
  const int32_t dtype = dtype_code(tensor);
  for (const Format& entry : formats()) {
    if (entry.dtype == dtype) return entry.format;
  }
  refuse(name, " has dtype ", dtype_name(tensor),
         "; values must be float32, bfloat16, float16 or float8_e4m3fn, and indices int32 or int64");
}

int32_t device_of(const char* name, const Tensor& tensor) {
  if (tensor.is_cuda()) return tensor.get_device_index();
  if (!tensor.is_cpu()) refuse(name, " is on neither the CPU nor a CUDA device; it must be on one of them");
  return NG_CPU;
}

std::string shape_text(const ng_tensor& tensor) {
  std::string text = "[";
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (axis > 0) text += ", ";
    text += std::to_string(tensor.shape[axis]);
  }
  return text + "]";
}

void require_float32(const char* name, const Tensor& tensor, const ng_tensor& view) {
  if (view.format != NG_FLOAT32) refuse(name, " has dtype ", dtype_name(tensor), "; it must be float32");
}

}  // namespace

std::string device_name(int32_t device) {
  return device == NG_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

// As Python spells it.
std::string dtype_name(const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Double:
      return "float64";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Byte:
      return "uint8";
    default:
      std::string name = torch::headeronly::toString(tensor.scalar_type());
      for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
      return name;
  }
}

bool holds_nibbles(const Tensor& tensor) { return dtype_code(tensor) == aoti_torch_dtype_int8(); }

int32_t dtype_of(int32_t format) {
  if (format == NG_INT4) return aoti_torch_dtype_int8();
  return std::find_if(formats().begin(), formats().end(),
                      [&](Format entry) { return entry.format == format; })
      ->dtype;
}

int64_t element_bytes(const ng_tensor& tensor) {
  return static_cast<int64_t>(aoti_torch_dtype_element_size(dtype_of(tensor.format)));
}

ng_tensor as_stored(ng_tensor tensor) {
  if (tensor.format == NG_INT4 && tensor.rank > 0) {
    tensor.shape[tensor.rank - 1] /= 2;
    for (int axis = 0; axis < tensor.rank - 1; ++axis) tensor.strides[axis] /= 2;
  }
  return tensor;
}

int64_t span_bytes(const ng_tensor& tensor) {
  const ng_tensor stored = as_stored(tensor);
  int64_t last = 0;
  for (int axis = 0; axis < stored.rank; ++axis) {
    if (stored.shape[axis] == 0) return 0;
    last += (stored.shape[axis] - 1) * stored.strides[axis];
  }
  return (last + 1) * element_bytes(tensor);
}

ng_tensor contiguous(int32_t format, std::initializer_list<int64_t> shape) {
  ng_tensor tensor{};
  tensor.size = sizeof tensor;
  tensor.format = format;
  for (const int64_t length : shape) tensor.shape[tensor.rank++] = length;
  return contiguous_like(tensor);
}

ng_tensor contiguous_like(ng_tensor tensor) {
  tensor.data = nullptr;
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= std::max<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

ng_tensor result_like(const ng_tensor& shape, int32_t format) {
  ng_tensor tensor = contiguous(format, {});
  tensor.rank = shape.rank;
  std::copy_n(shape.shape, shape.rank, tensor.shape);
  return contiguous_like(tensor);
}

ng_tensor scale_layout(const ng_tensor& data, Block block) {
  ng_tensor scale = result_like(data, NG_FLOAT32);
  for (int side = 0; side < 2; ++side) {
    const int axis = data.rank - 2 + side;
    if (axis >= 0)
      scale.shape[axis] = block[side] > 0 ? (data.shape[axis] + block[side] - 1) / block[side] : 1;
  }
  return contiguous_like(scale);
}

ng_tensor scales_of(const ng_tensor& quantized) {
  ng_tensor scales = scale_layout(quantized, {quantized.block[0], quantized.block[1]});
  scales.data = quantized.scale;
  std::copy_n(quantized.scale_strides, quantized.rank, scales.strides);
  return scales;
}

Operands::Operands(const char* leader_name, const Tensor& leader)
    : leader_name_(leader_name), device_(device_of(leader_name, leader)) {}

ng_tensor Operands::view_as(int32_t format, const char* name, const Tensor& tensor) const {
  if (const int32_t device = device_of(name, tensor); device != device_) {
    refuse(name, " is on device ", device_name(device), "; it must be on ", device_name(device_), ", like ",
           leader_name_);
  }
  const auto shape = tensor.sizes();
  if (shape.size() > NG_MAX_RANK) refuse(name, " has ", shape.size(), " axes; the limit is ", NG_MAX_RANK);
  ng_tensor view{};
  view.size = sizeof view;
  view.data = tensor.data_ptr();
  view.format = format;
  view.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), view.shape);
  std::copy_n(tensor.strides().begin(), view.rank, view.strides);
  return view;
}

ng_tensor Operands::view(const char* name, const Tensor& tensor) const {
  return view_as(format_of(name, tensor), name, tensor);
}

ng_tensor Operands::view(const char* name, const OptionalTensor& tensor) const {
  return tensor ? view(name, *tensor) : ng_tensor{};
}

ng_tensor Operands::nibbles(const char* name, const Tensor& bytes) const {
  ng_tensor result = view_as(NG_INT4, name, bytes);
  // The last stride stays as it is: anything but 1 is refused by the C ABI.
  if (result.rank > 0) result.shape[result.rank - 1] *= 2;
  for (int axis = 0; axis < result.rank - 1; ++axis) result.strides[axis] *= 2;
  return result;
}

ng_tensor Operands::quantized(const char* name, const Tensor& data, const char* scale_name,
                              const Tensor& scale, Block block) const {
  ng_tensor result = holds_nibbles(data) ? nibbles(name, data) : view(name, data);
  add_scale(result, scale_name, scale, block);
  return result;
}

void Operands::add_scale(ng_tensor& data, const char* name, const Tensor& scale, Block block) const {
  const ng_tensor given = view(name, scale);
  const ng_tensor wanted = scale_layout(data, block);
  require_float32(name, scale, given);
  if (!std::equal(given.shape, given.shape + given.rank, wanted.shape, wanted.shape + wanted.rank)) {
    refuse(name, " has shape ", shape_text(given), "; data of shape ", shape_text(data), " needs ",
           shape_text(wanted));
  }
  data.scale = static_cast<float*>(given.data);
  std::copy_n(given.strides, given.rank, data.scale_strides);
  std::copy(block.begin(), block.end(), data.block);
}

const float* Operands::scalar(const char* name, const OptionalTensor& tensor) const {
  if (!tensor) return nullptr;
  const ng_tensor given = view(name, *tensor);
  require_float32(name, *tensor, given);
  if (tensor->numel() != 1) refuse(name, " has shape ", shape_text(given), "; it must hold one value");
  return static_cast<const float*>(given.data);
}

}  // namespace ng::binding
