// The tensors of one call, in the C ABI's terms. It checks what those cannot carry: devices and the shapes of
// scales. Activations and outputs that the kernels cannot address are staged: they get contiguous stand-ins.
#pragma once

#include <vector>

#include "core/footprint.hpp"
#include "runtime.hpp"
#include "tensors.hpp"

namespace ng::binding {

enum class Rows { kAny, kContiguous, kAligned };  // what the kernels need; kAny is never staged

struct Use {
  Access access = Access::kRead;
  Rows rows = Rows::kAny;
  bool skips_rows = false;  // an output, of which the device chooses the rows to write
};

template <class Args>
using WorkspaceQuery = ng_status (*)(const Args*, int32_t, size_t*);

// Declaring a tensor allocates and copies nothing, so that queries cost no memory.
class Call {
 public:
  // Each tensor must be on the device of the leading one.
  Call(const char* leader_name, const Tensor& leader)
      : leader_name_(leader_name), device_(device_of(leader_name, leader)) {
    slots_.reserve(kUsualTensors);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] int32_t device() const { return device_; }

  // Null for an absent tensor.
  ng_tensor* add(const char* name, OptionalTensor tensor, Use use = {},
                 std::optional<ng_format> dtype = std::nullopt);
  const ng_tensor* add_bools(const char* name, OptionalTensor tensor);
  // The caller's tensor, or else a new one of this layout.
  ng_tensor* add_output(const char* name, OptionalTensor tensor, const ng_tensor& layout, Use use);
  void add_scale(ng_tensor* data, const char* name, Tensor scale, Block block);
  // The zero points of int4, or the global scale of NVFP4.
  void add_extra(ng_tensor* weights, OptionalTensor extra);
  // The address of a tensor's one float32 value.
  const float* add_scalar(const char* name, OptionalTensor tensor);

  // The C ABI does this too, but sees only the stand-ins.
  void require_apart() const;

  // Gives staged tensors the layouts of their stand-ins. False if there is none.
  bool stage();

  template <class Args>
  void run(const Args& args, ng_status (*launch)(const Args*, const ng_context*),
           WorkspaceQuery<Args> query = nullptr) {
    const auto check_arguments = [&] {
      size_t bytes = 0;
      if (query != nullptr) check(query(&args, device_, &bytes), note);
    };
    if (stage()) check_arguments();
    try {
      make_stand_ins();
    } catch (const std::runtime_error&) {
      check_arguments();  // a bad shape, rather than the memory that it would take
      throw;
    }
    const ng_context context{sizeof context,     device_, prepare_stream(device_), nullptr, 0,
                             allocate_workspace, this};
    check(launch(&args, &context), note);
    copy_back();
  }

  // After run.
  Tensor result(const ng_tensor* output);

  const char* note = "";  // for the C ABI's refusals

 private:
  static constexpr size_t kUsualTensors = 10;

  struct Slot {
    OptionalTensor given, scale, stand_in;
    Use use;
    bool staged = false;  // also a new output, which is its own stand-in
  };

  static void* allocate_workspace(void* call, size_t bytes) noexcept;
  void require_device(const char* name, const Tensor& tensor) const;
  Slot& slot_of(const ng_tensor* view);
  void make_stand_ins();
  void copy_back();

  const char* leader_name_;
  int32_t device_;
  Arguments arguments_;
  std::vector<Slot> slots_;  // one for each argument
  // The caching allocator hands it out again only on this stream, so it may be freed while kernels are
  // queued.
  GpuMemory raw_workspace_{nullptr, nullptr};
  OptionalTensor workspace_;  // on any other device
};

}  // namespace ng::binding
