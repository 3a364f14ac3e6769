#include "core/footprint.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory_resource>
#include <vector>

#include "core/error.hpp"
#include "core/formats.hpp"

namespace ng {
namespace {

struct Axis {
  int64_t stride = 0;  // in bytes, made non-negative
  int64_t length = 1;
};

struct Footprint {
  uintptr_t begin = 0, end = 0;  // both 0 when empty
  int64_t element_bytes = 0;
  std::array<Axis, NG_MAX_RANK> axes{};
};

Footprint footprint_of(const ng_tensor& tensor) {
  if (tensor.data == nullptr || is_empty(tensor)) return {};
  const ng_tensor stored = as_stored(tensor);
  const int64_t element_bytes = ceil_div(info_of(static_cast<ng_format>(tensor.format)).bits, 8);
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  Footprint footprint{start, start + element_bytes, element_bytes};
  for (int axis = 0; axis < stored.rank; ++axis) {
    const int64_t length = stored.shape[axis];
    if (length == 1) continue;  // its stride may hold anything
    const int64_t stride = stored.strides[axis] * element_bytes;
    (stride < 0 ? footprint.begin : footprint.end) += stride * (length - 1);
    footprint.axes[axis] = {std::abs(stride), length};
  }
  return footprint;
}

// Decides whether some sum of stride * index, one index per axis, falls in a range.
class OffsetSearch {
 public:
  void add(const Axis& axis) {
    if (axis.stride == 0 || axis.length == 1) return;
    // Axes of one stride act as one longer axis, which settles slices of a common buffer in a few steps.
    size_t place = 0;
    while (place < count_ && axes_[place].stride > axis.stride) ++place;
    if (place < count_ && axes_[place].stride == axis.stride) {
      axes_[place].length += axis.length - 1;
      return;
    }
    for (size_t later = count_++; later > place; --later) axes_[later] = axes_[later - 1];
    axes_[place] = axis;
  }

  // The problem is NP-hard in general: a search that runs too long answers yes, the safe side.
  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis
  bool reaches(int64_t low, int64_t high, size_t first = 0) {
    if (high < 0) return false;
    if (first == count_) return low <= 0;
    int64_t inner_reach = 0;
    for (size_t inner = first + 1; inner < count_; ++inner) {
      inner_reach += axes_[inner].stride * (axes_[inner].length - 1);
    }
    const auto [stride, length] = axes_[first];
    const int64_t last_index = std::min(high / stride, length - 1);
    for (int64_t index = ceil_div(std::max<int64_t>(low - inner_reach, 0), stride); index <= last_index;
         ++index) {
      if (--steps_left_ < 0 || reaches(low - index * stride, high - index * stride, first + 1)) return true;
    }
    return false;
  }

 private:
  std::array<Axis, size_t{2} * NG_MAX_RANK> axes_{};  // largest stride first
  size_t count_ = 0;
  int64_t steps_left_ = int64_t{1} << 22;
};

bool meet(const Footprint& a, const Footprint& b) {
  if (a.begin >= b.end || b.begin >= a.end) return false;
  // Count a's bytes up from its first and b's down from its last. They meet where the two counts add up to
  // the distance between those ends.
  OffsetSearch search;
  for (const Axis& axis : a.axes) search.add(axis);
  for (const Axis& axis : b.axes) search.add(axis);
  const auto distance = static_cast<int64_t>(b.end - 1 - a.begin);
  return search.reaches(distance - (a.element_bytes - 1) - (b.element_bytes - 1), distance);
}

// An argument's data, or its scales.
struct Part {
  const Argument* argument;
  const char* field;
  Access access;
  Footprint footprint;
};

void require_distinct_elements(const Part& output) {
  auto axes = output.footprint.axes;
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t extent = output.footprint.element_bytes;
  for (const auto& [stride, length] : axes) {
    require(length == 1 || stride >= extent, output.argument->name, output.field, " has a stride of ", stride,
            " bytes where its inner axes span ", extent, "; the elements of an output must not overlap");
    extent += stride * (length - 1);
  }
}

void require_no_shared_byte(const Part& output, const Part& other) {
  const bool may_be_out = other.access == Access::kReadOrOut;
  if (may_be_out && is_same_view(output.argument->tensor, other.argument->tensor)) return;
  require(!meet(output.footprint, other.footprint), output.argument->name, output.field, " overlaps ",
          other.argument->name, other.field, " (they start ",
          static_cast<int64_t>(other.footprint.begin - output.footprint.begin), " bytes apart); ",
          may_be_out ? "an output must be that very view, or lie apart from it"
                     : "what a call writes must not overlap its other arguments");
}

}  // namespace

void Arguments::require_apart() const {
  // An array of parts would be initialised whole, though most calls fill a quarter of it.
  alignas(Part) std::array<std::byte, 2 * kCapacity * sizeof(Part)> room;
  std::pmr::monotonic_buffer_resource arena(room.data(), room.size());
  std::pmr::vector<Part> parts(&arena);
  parts.reserve(2 * count_);
  for (const Argument& argument : std::span(all_).first(count_)) {
    const auto& [name, access, tensor] = argument;
    parts.push_back(
        {&argument, "", access == Access::kWriteData ? Access::kWrite : access, footprint_of(tensor)});
    if (tensor.block[0] == 0 || is_empty(tensor)) continue;
    parts.push_back({&argument, ".scale", access == Access::kWrite ? access : Access::kRead,
                     footprint_of(scales_of(tensor))});
  }
  for (const Part& output : parts) {
    if (output.access != Access::kWrite) continue;
    require_distinct_elements(output);
    for (const Part& other : parts) {
      if (&other != &output) require_no_shared_byte(output, other);
    }
  }
}

bool is_empty(const ng_tensor& tensor) { return std::count(tensor.shape, tensor.shape + tensor.rank, 0) > 0; }

bool is_same_view(const ng_tensor& a, const ng_tensor& b) {
  if (a.data != b.data || a.format != b.format || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}

bool share_a_byte(const ng_tensor& a, const ng_tensor& b) { return meet(footprint_of(a), footprint_of(b)); }

ng_tensor as_stored(ng_tensor tensor) {
  const auto dtype = static_cast<ng_format>(tensor.format);
  if (info_of(dtype).bits >= 8) return tensor;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t& elements = axis == tensor.rank - 1 ? tensor.shape[axis] : tensor.strides[axis];
    elements = bytes_of(dtype, elements);
  }
  return tensor;
}

ng_tensor scales_of(const ng_tensor& quantized) {
  ng_tensor scales{};
  scales.size = sizeof scales;
  scales.data = quantized.scale;
  scales.format = quantized.scale_format == 0 ? NG_FLOAT32 : static_cast<int32_t>(quantized.scale_format);
  scales.rank = quantized.rank;
  for (int axis = 0; axis < scales.rank; ++axis) {
    const int64_t side = axis < scales.rank - 2 ? 1 : quantized.block[axis + 2 - scales.rank];
    scales.shape[axis] = side > 0 ? ceil_div(quantized.shape[axis], side) : 1;
    scales.strides[axis] = quantized.scale_strides[axis];
  }
  return scales;
}

}  // namespace ng
