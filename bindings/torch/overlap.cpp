#include "overlap.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "tensors.hpp"

namespace ng::binding {
namespace {

// The bytes that a tensor occupies.
struct Footprint {
  struct Axis {
    int64_t pitch = 0;  // in bytes
    int64_t length = 1;
  };

  explicit Footprint(const ng_tensor& tensor)
      : begin(reinterpret_cast<intptr_t>(tensor.data)),
        end(begin + span_bytes(tensor)),
        element(element_bytes(tensor)) {
    const ng_tensor stored = as_stored(tensor);
    for (int axis = 0; axis < stored.rank; ++axis) {
      if (stored.shape[axis] > 1) axes[axis] = {stored.strides[axis] * element, stored.shape[axis]};
    }
    std::ranges::sort(axes, {}, &Axis::pitch);
  }

  // Seen as runs of bytes, each spanned by the axes whose pitch is below `least_pitch`.
  [[nodiscard]] int64_t run_bytes(int64_t least_pitch) const {
    int64_t bytes = element;
    for (const auto& [pitch, length] : axes) bytes += pitch < least_pitch ? pitch * (length - 1) : 0;
    return bytes;
  }

  // Every run starts a multiple of this from the first.
  [[nodiscard]] int64_t period(int64_t least_pitch) const {
    int64_t common = 0;
    for (const Axis& axis : axes) common = axis.pitch < least_pitch ? common : std::gcd(common, axis.pitch);
    return common;
  }

  intptr_t begin, end;
  int64_t element;
  std::array<Axis, NG_MAX_RANK> axes;  // smallest pitch first
};

// Whether the runs of `a` and `b` keep to separate parts of their common period.
bool take_turns(const Footprint& a, const Footprint& b, int64_t least_pitch) {
  const int64_t period = std::gcd(a.period(least_pitch), b.period(least_pitch));
  if (period == 0) return false;
  const int64_t b_start = ((b.begin - a.begin) % period + period) % period;
  return b_start >= a.run_bytes(least_pitch) && b_start + b.run_bytes(least_pitch) <= period;
}

// Slices of one buffer can interleave without touching: by matrices, by rows or by elements.
bool apart(const Footprint& a, const Footprint& b) {
  const auto separates = [&](const Footprint::Axis& axis) { return take_turns(a, b, axis.pitch); };
  return std::max(a.begin, b.begin) >= std::min(a.end, b.end) || std::ranges::any_of(a.axes, separates) ||
         std::ranges::any_of(b.axes, separates);
}

}  // namespace

bool same_view(const ng_tensor& a, const ng_tensor& b) {
  if (a.data != b.data || a.format != b.format || !std::ranges::equal(a.shape, b.shape)) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void Output::require_distinct_elements() const {
  const Footprint footprint(view);
  if (footprint.begin == footprint.end) return;
  int64_t inner_bytes = footprint.element;
  for (const auto& [pitch, length] : footprint.axes) {
    if (length > 1 && pitch < inner_bytes) {
      refuse(name, " has a stride of ", pitch, " bytes where its inner axes span ", inner_bytes,
             "; its elements must not overlap");
    }
    inner_bytes += pitch * (length - 1);
  }
}

void Output::require_apart(const char* input_name, const ng_tensor& input, bool may_be_same) const {
  if (if_present(input) == nullptr) return;
  const Footprint written(view);
  if (input.scale != nullptr && !apart(written, Footprint(scales_of(input)))) {
    refuse(name, " overlaps ", input_name, ".scale; what a call writes must not overlap its other arguments");
  }
  if ((may_be_same && same_view(view, input)) || apart(written, Footprint(input))) return;
  refuse(name, " overlaps ", input_name,
         may_be_same ? "; it must be that very view, or lie apart from it"
                     : "; what a call writes must not overlap its other arguments");
}

}  // namespace ng::binding
