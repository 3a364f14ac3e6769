// Contiguous stand-ins for activations and outputs that the kernels cannot address. Weights get none.
#pragma once

#include <array>
#include <cstdint>

#include "narrowgauge.h"
#include "overlap.hpp"
#include "runtime.hpp"

namespace ng::binding {

bool has_contiguous_rows(const ng_tensor& tensor);

// Allocates memory for `layout` and points it there.
Tensor materialize(ng_tensor& layout, int32_t device);

void copy(const Tensor& from, const Tensor& to);

// The stand-ins of one call. Declaring a tensor only rewrites its view, so that queries cost no memory.
// The output is declared first. Tensors and views must outlive this object.
class Staging {
 public:
  enum class Rows { kContiguous, kAligned };  // what the kernels need
  enum class Written { kWhole, kSomeRows };

  // Without `given`, `view` is the layout of the result.
  void output(const OptionalTensor& given, ng_tensor& view, Rows rows, Written written);
  void input(const char* name, const Tensor& given, ng_tensor& view, Rows rows, bool may_be_out);
  // An input that is read in place.
  void keep_apart(const char* name, const ng_tensor& view) const;
  void keep_apart(const char* name, const float* scalar) const;

  // Before and after the kernels. finish returns the output.
  void start(int32_t device);
  Tensor finish();

 private:
  struct Slot {
    const Tensor* given = nullptr;
    ng_tensor* view = nullptr;  // null: used in place
    OptionalTensor stand_in;
  };

  [[nodiscard]] bool hides_output() const { return out_.given != nullptr && out_.view != nullptr; }
  [[nodiscard]] Output given_output() const { return {"out", given_out_}; }

  Slot out_;
  ng_tensor given_out_{};
  Written written_ = Written::kWhole;
  std::array<Slot, 2> inputs_;
  size_t staged_inputs_ = 0;
};

}  // namespace ng::binding
