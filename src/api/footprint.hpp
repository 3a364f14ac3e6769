// The bytes that an argument occupies, and whether two arguments share one.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "api/tensor.hpp"

namespace ng::api {

class Footprint {
 public:
  static Footprint of_data(const Tensor& tensor);
  static Footprint of_scales(const Tensor& tensor);  // empty unless the tensor is e4m3 or int4
  static Footprint of_bytes(const void* start, size_t bytes, const char* name);
  static Footprint of_static_scale(const float* scale, const char* name) {
    return of_bytes(scale, sizeof(float), name);
  }
  static Footprint of_workspace(const Context& context) {
    return of_bytes(context.workspace, context.workspace_bytes, "workspace");
  }

  // For outputs: refuses strides under which two elements may have one address.
  void require_distinct_elements() const;

  // Exact, so that interleaved slices of one buffer pass.
  void require_apart_from(const Footprint& other) const {
    if (begin_ < other.end_ && other.begin_ < end_) require_no_shared_byte(other);
  }
  void require_apart_from(std::span<const Footprint> others) const {
    for (const Footprint& other : others) require_apart_from(other);
  }

  struct Axis {
    int64_t stride = 0;
    int64_t length = 1;
  };

 private:
  using Axes = std::array<Axis, NG_MAX_RANK>;

  Footprint(const void* start, int64_t element_size, const Axes& axes, const char* name, const char* field);
  void require_no_shared_byte(const Footprint& other) const;

  uintptr_t begin_ = 0, end_ = 0;  // both 0 when empty
  int64_t element_size_;
  Axes axes_;  // strides in bytes, made non-negative
  const char* name_;
  const char* field_;
};

// A call's output and its workspace, checked against each other.
class Writes {
 public:
  Writes(const Tensor& out, const Context& context)
      : out_(Footprint::of_data(out)), workspace_(Footprint::of_workspace(context)) {
    out_.require_distinct_elements();
    out_.require_apart_from(workspace_);
  }

  // One footprint, or several.
  template <class Others>
  void require_apart_from(const Others& others) const {
    out_.require_apart_from(others);
    workspace_.require_apart_from(others);
  }

 private:
  Footprint out_, workspace_;
};

}  // namespace ng::api
