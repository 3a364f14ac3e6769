#include "api/footprint.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"

namespace ng::api {
namespace {

using Axis = Footprint::Axis;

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

}  // namespace

Footprint::Footprint(const void* start, int64_t element_size, const Axes& axes, const char* name,
                     const char* field)
    : element_size_(element_size), axes_(axes), name_(name), field_(field) {
  if (start == nullptr || element_size == 0) return;
  auto begin = reinterpret_cast<uintptr_t>(start);
  int64_t extent = element_size;
  for (Axis& axis : axes_) {
    if (axis.length == 0) return;
    const int64_t step = std::abs(axis.stride) * element_size;
    if (axis.stride < 0) begin -= step * (axis.length - 1);
    extent += step * (axis.length - 1);
    axis.stride = step;
  }
  begin_ = begin;
  end_ = begin + extent;
}

Footprint Footprint::of_data(const Tensor& tensor) {
  if (tensor.format == NG_INT4) {
    const Axes bytes{{{tensor.group_stride / 2, tensor.groups},
                      {tensor.row_stride / 2, tensor.rows},
                      {1, tensor.cols / 2}}};
    return {tensor.data, 1, bytes, tensor.name, ""};
  }
  const Axes axes{{{tensor.group_stride, tensor.groups},
                   {tensor.row_stride, tensor.rows},
                   {tensor.col_stride, tensor.cols}}};
  return {tensor.data, element_bytes(tensor.format), axes, tensor.name, ""};
}

Footprint Footprint::of_scales(const Tensor& tensor) {
  const Scales& scales = tensor.scales;
  const Axes axes{{{scales.group_stride, tensor.groups},
                   {scales.row_stride, ceil_div(tensor.rows, scales.block_rows)},
                   {scales.col_stride, ceil_div(tensor.cols, scales.block_cols)}}};
  return {scales.data, sizeof(float), axes, tensor.name, ".scale"};
}

Footprint Footprint::of_bytes(const void* start, size_t bytes, const char* name) {
  constexpr size_t kLargest = size_t{1} << 57;
  require(bytes <= kLargest, name, " has ", bytes, " bytes; it must have at most 2^57");
  return {start, static_cast<int64_t>(bytes), Axes{}, name, ""};
}

void Footprint::require_distinct_elements() const {
  if (begin_ == end_) return;
  Axes axes = axes_;
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) { return a.stride < b.stride; });
  int64_t extent = element_size_;
  for (const auto& [stride, length] : axes) {
    require(length == 1 || stride >= extent, name_, field_, " has a stride of ", stride,
            " bytes where its inner axes span ", extent, "; the elements of an output must not overlap");
    extent += stride * (length - 1);
  }
}

void Footprint::require_no_shared_byte(const Footprint& other) const {
  // Count this footprint's bytes up from its first and the other's down from its last. They meet where the
  // two counts add up to the distance between those ends.
  OffsetSearch search;
  for (const Axis& axis : axes_) search.add(axis);
  for (const Axis& axis : other.axes_) search.add(axis);
  const auto distance = static_cast<int64_t>(other.end_ - 1 - begin_);
  const int64_t within_elements = element_size_ - 1 + other.element_size_ - 1;
  require(!search.reaches(distance - within_elements, distance), name_, field_, " overlaps ", other.name_,
          other.field_, " (they start ", static_cast<int64_t>(other.begin_ - begin_),
          " bytes apart); what a call writes must not overlap its other arguments");
}

}  // namespace ng::api
