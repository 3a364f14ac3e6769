// How the ops are told an activation.
#pragma once

#include <cstdint>
#include <optional>

namespace ng::binding {

// An `int activation` is an ng_activation plus these flags, so that they cost no arguments of their own.
enum class Flag : int32_t {
  kLimitAfter = 256,
  kInterleaved = 512,
  kUngated = 1024,
  kWeightOnInput = 2048,
  kWeightOnly = 4096
};

struct ActivationCode {
  int32_t code;

  [[nodiscard]] int32_t activation() const { return code % static_cast<int32_t>(Flag::kLimitAfter); }
  [[nodiscard]] bool has(Flag flag) const { return (code & static_cast<int32_t>(flag)) != 0; }
};

// An optional value that the C ABI reads on the host.
class HostFloat {
 public:
  const float* hold(std::optional<double> value) {
    if (!value) return nullptr;
    value_ = static_cast<float>(*value);
    return &value_;
  }

 private:
  float value_ = 0.0F;
};

}  // namespace ng::binding
