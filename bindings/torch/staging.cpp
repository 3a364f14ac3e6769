#include "staging.hpp"

#include <algorithm>
#include <numeric>

#include "tensors.hpp"

namespace ng::binding {
namespace {

constexpr int64_t kRowAlignment = 16;

intptr_t address(const ng_tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.data); }

bool same_view(const ng_tensor& a, const ng_tensor& b) {
  return a.data == b.data && a.format == b.format && std::equal(a.shape, a.shape + NG_MAX_RANK, b.shape) &&
         std::equal(a.strides, a.strides + NG_MAX_RANK, b.strides);
}

int64_t row_pitch(const ng_tensor& matrix) { return matrix.strides[0] * element_bytes(matrix); }

int64_t row_bytes(const ng_tensor& matrix) {
  return ((matrix.shape[1] - 1) * matrix.strides[1] + 1) * element_bytes(matrix);
}

// Whether `a` and `b` keep to separate parts of every `period` bytes: the first a_bytes and b_bytes from
// each.
bool take_turns(const ng_tensor& a, int64_t a_bytes, const ng_tensor& b, int64_t b_bytes, int64_t period) {
  if (period == 0) return false;
  const int64_t b_start = ((address(b) - address(a)) % period + period) % period;
  return b_start >= a_bytes && b_start + b_bytes <= period;
}

// Slices of one buffer can interleave without touching, by rows or by elements.
bool side_by_side(const ng_tensor& a, const ng_tensor& b) {
  if (a.rank != 2 || b.rank != 2) return false;
  const int64_t row_period = std::gcd(row_pitch(a), row_pitch(b));
  const int64_t step = std::gcd(a.strides[1] * element_bytes(a), b.strides[1] * element_bytes(b));
  return take_turns(a, row_bytes(a), b, row_bytes(b), row_period) ||
         take_turns(a, element_bytes(a), b, element_bytes(b), std::gcd(row_period, step));
}

}  // namespace

bool has_contiguous_rows(const ng_tensor& tensor) {
  return tensor.rank == 0 || tensor.strides[tensor.rank - 1] == 1;
}

bool has_aligned_rows(const ng_tensor& tensor) {
  return has_contiguous_rows(tensor) && address(tensor) % kRowAlignment == 0 &&
         (tensor.shape[0] <= 1 || row_pitch(tensor) % kRowAlignment == 0);
}

Tensor materialize(ng_tensor& layout, int32_t device) {
  Tensor tensor = allocate(layout, device);
  layout.data = tensor.data_ptr();
  return tensor;
}

void copy(const Tensor& from, const Tensor& to) {
  // The ops are not differentiable, so their copies must not be recorded either.
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const AOTITorchError status = aoti_torch_copy_(to.get(), from.get(), /*non_blocking=*/1);
  aoti_torch_grad_mode_set_enabled(grad_mode);
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("torch could not copy a strided tensor");
}

void require_distinct_elements(const ng_tensor& out) {
  const int inner = out.strides[1] <= out.strides[0] ? 1 : 0;
  const int outer = 1 - inner;
  const bool inner_distinct = out.shape[inner] <= 1 || out.strides[inner] > 0;
  const bool outer_distinct =
      out.shape[outer] <= 1 || out.strides[outer] > (out.shape[inner] - 1) * out.strides[inner];
  if (span_bytes(out) > 0 && !(inner_distinct && outer_distinct)) {
    refuse("out has strides [", out.strides[0], ", ", out.strides[1], "]; its elements must not overlap");
  }
}

void require_apart(const ng_tensor& out, const char* name, const ng_tensor& input, bool may_be_same) {
  if (if_present(input) == nullptr || (may_be_same && same_view(out, input))) return;
  const intptr_t begin = std::max(address(out), address(input));
  const intptr_t end = std::min(address(out) + span_bytes(out), address(input) + span_bytes(input));
  if (begin < end && !side_by_side(out, input)) {
    refuse("out overlaps ", name, "; it may be exactly x or add, and must not overlap anything else");
  }
}

}  // namespace ng::binding
