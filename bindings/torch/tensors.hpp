// Turns torch tensors into the C ABI's, and checks what those cannot carry: devices and the scales' shapes.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "narrowgauge.h"
#include "runtime.hpp"

namespace ng::binding {

using Block = std::array<int64_t, 2>;

std::string device_name(int32_t device);
std::string dtype_name(const Tensor& tensor);
bool holds_nibbles(const Tensor& tensor);
int32_t dtype_of(int32_t format);
int64_t element_bytes(const ng_tensor& tensor);

// The shape and strides that torch sees: int4 counts pairs of nibbles there.
ng_tensor as_stored(ng_tensor tensor);

// From the first byte to just past the last.
int64_t span_bytes(const ng_tensor& tensor);

// Layouts without data.
ng_tensor contiguous(int32_t format, std::initializer_list<int64_t> shape);
ng_tensor contiguous_like(ng_tensor tensor);
ng_tensor result_like(const ng_tensor& shape, int32_t format);  // without scales
ng_tensor scale_layout(const ng_tensor& data, Block block);

// The scales of a quantised tensor, as a tensor of their own.
ng_tensor scales_of(const ng_tensor& quantized);

// The tensors of one call. Each must be on the device of the leading one.
class Operands {
 public:
  Operands(const char* leader_name, const Tensor& leader);

  [[nodiscard]] int32_t device() const { return device_; }

  [[nodiscard]] ng_tensor view(const char* name, const Tensor& tensor) const;
  // An absent tensor has size 0: see if_present.
  [[nodiscard]] ng_tensor view(const char* name, const OptionalTensor& tensor) const;
  [[nodiscard]] ng_tensor nibbles(const char* name, const Tensor& bytes) const;
  // `data` is float8_e4m3fn, or int8 for nibbles.
  [[nodiscard]] ng_tensor quantized(const char* name, const Tensor& data, const char* scale_name,
                                    const Tensor& scale, Block block) const;
  // Checks `scale` against `data` and attaches it.
  void add_scale(ng_tensor& data, const char* name, const Tensor& scale, Block block) const;
  // The address of a tensor's one float32 value; null if it is absent.
  [[nodiscard]] const float* scalar(const char* name, const OptionalTensor& tensor) const;

 private:
  [[nodiscard]] ng_tensor view_as(int32_t format, const char* name, const Tensor& tensor) const;

  const char* leader_name_;
  int32_t device_;
};

inline const ng_tensor* if_present(const ng_tensor& tensor) { return tensor.size != 0 ? &tensor : nullptr; }

}  // namespace ng::binding
