// The bytes that a call's arguments occupy, and whether it would write to one that two of them share.
// The torch binding compiles this too: the C ABI never sees the tensors that the binding stages.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "narrowgauge.h"

namespace ng {

// kReadOrOut: an output may be that very view. kWriteData: the scales are only read.
enum class Access { kRead, kReadOrOut, kWriteData, kWrite };

// `tensor` has scales unless its block is zero.
struct Argument {
  const char* name;
  Access access;
  ng_tensor tensor;
};

// All the memory of one call: tensors, static scales and the workspace.
class Arguments {
 public:
  static constexpr size_t kCapacity = 36;  // a block with all its options

  ng_tensor& add(const char* name, Access access, const ng_tensor& tensor) {
    return (all_.at(count_++) = {name, access, tensor}).tensor;
  }
  [[nodiscard]] std::span<Argument> all() { return std::span(all_).first(count_); }

  // Refuses an output whose elements may share an address, or that shares a byte with another argument.
  void require_apart() const;

 private:
  std::array<Argument, kCapacity> all_;
  size_t count_ = 0;
};

bool is_empty(const ng_tensor& tensor);
bool is_same_view(const ng_tensor& a, const ng_tensor& b);

// Exact, so that interleaved slices of one buffer pass. Scales are left aside.
bool share_a_byte(const ng_tensor& a, const ng_tensor& b);

// Elements of less than a byte are counted in whole bytes, as torch counts them.
ng_tensor as_stored(ng_tensor tensor);

// The scales of a quantised tensor, as a tensor of their own.
ng_tensor scales_of(const ng_tensor& quantized);

}  // namespace ng
