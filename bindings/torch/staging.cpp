#include "staging.hpp"

#include <span>
#include <utility>

#include "tensors.hpp"

namespace ng::binding {
namespace {

// Whether the rows are contiguous and start on 16-byte boundaries.
bool has_aligned_rows(const ng_tensor& tensor) {
  constexpr int64_t kRowAlignment = 16;
  if (!has_contiguous_rows(tensor) || reinterpret_cast<intptr_t>(tensor.data) % kRowAlignment != 0)
    return false;
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] * element_bytes(tensor) % kRowAlignment != 0)
      return false;
  }
  return true;
}

bool has_rows(const ng_tensor& tensor, Staging::Rows rows) {
  return rows == Staging::Rows::kAligned ? has_aligned_rows(tensor) : has_contiguous_rows(tensor);
}

}  // namespace

bool has_contiguous_rows(const ng_tensor& tensor) {
  return tensor.rank == 0 || tensor.strides[tensor.rank - 1] == 1;
}

Tensor materialize(ng_tensor& layout, int32_t device) {
  Tensor tensor = allocate(layout, device);
  layout.data = tensor.data_ptr();
  return tensor;
}

void copy(const Tensor& from, const Tensor& to) {
  // Like a kernel, this may write to an inference tensor in any mode. torch allows that only through an
  // alias.
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(to.get(), to.dim(), to.sizes().data(), to.strides().data(), 0, &handle));
  const Tensor alias(handle);
  // The ops are not differentiable, so their copies must not be recorded either.
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = aoti_torch_copy_(alias.get(), from.get(), /*non_blocking=*/1);
  aoti_torch_grad_mode_set_enabled(grad_mode);
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("torch could not copy a strided tensor");
}

void Staging::output(const OptionalTensor& given, ng_tensor& view, Rows rows, Written written) {
  written_ = written;
  if (given) {
    out_.given = &*given;
    given_out_ = view;
    if (has_rows(view, rows)) return;
    given_output().require_distinct_elements();
  }
  view = contiguous_like(view);
  out_.view = &view;
}

void Staging::input(const char* name, const Tensor& given, ng_tensor& view, Rows rows, bool may_be_out) {
  const bool staged = !has_rows(view, rows);
  if (out_.given != nullptr && (staged || hides_output()))
    given_output().require_apart(name, view, may_be_out);
  if (!staged) return;
  view = contiguous_like(view);
  inputs_.at(staged_inputs_++) = {&given, &view, std::nullopt};
}

void Staging::keep_apart(const char* name, const ng_tensor& view) const {
  if (hides_output()) given_output().require_apart(name, view);
}

void Staging::keep_apart(const char* name, const float* scalar) const {
  if (!hides_output() || scalar == nullptr) return;
  ng_tensor view = contiguous(NG_FLOAT32, {});
  view.data = const_cast<float*>(scalar);
  keep_apart(name, view);
}

void Staging::start(int32_t device) {
  for (Slot& input : std::span(inputs_).first(staged_inputs_)) {
    copy(*input.given, input.stand_in.emplace(materialize(*input.view, device)));
  }
  if (out_.view == nullptr) return;
  const Tensor& stand_in = out_.stand_in.emplace(materialize(*out_.view, device));
  // Only the device knows which rows will be written, so the others make the round trip.
  if (hides_output() && written_ == Written::kSomeRows) copy(*out_.given, stand_in);
}

Tensor Staging::finish() {
  if (!out_.stand_in) return *out_.given;
  if (hides_output()) copy(*out_.stand_in, *out_.given);
  return std::move(*out_.stand_in);
}

}  // namespace ng::binding
