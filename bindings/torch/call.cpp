#include "call.hpp"

#include <algorithm>
#include <utility>

#include "core/formats.hpp"

namespace ng::binding {
namespace {

bool has_rows(const ng_tensor& tensor, Rows rows) {
  constexpr int64_t kRowAlignment = 16;
  if (rows == Rows::kAny || tensor.rank == 0) return true;
  if (tensor.strides[tensor.rank - 1] != 1) return false;
  auto starts = reinterpret_cast<intptr_t>(tensor.data);
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    if (tensor.shape[axis] > 1)
      starts |= bytes_of(static_cast<ng_format>(tensor.format), tensor.strides[axis]);
  }
  return rows == Rows::kContiguous || starts % kRowAlignment == 0;
}

bool is_written(const Use& use) { return use.access == Access::kWrite || use.access == Access::kWriteData; }

}  // namespace

void Call::require_device(const char* name, const Tensor& tensor) const {
  if (const int32_t device = device_of(name, tensor); device != device_) {
    refuse(name, " is on device ", device_name(device), "; it must be on ", device_name(device_), ", like ",
           leader_name_);
  }
}

ng_tensor* Call::add(const char* name, OptionalTensor tensor, Use use, std::optional<ng_format> dtype) {
  if (!tensor) return nullptr;
  require_device(name, *tensor);
  ng_tensor& added = arguments_.add(name, use.access, view_of(name, *tensor, dtype));
  slots_.push_back({std::move(tensor), {}, {}, use, !has_rows(added, use.rows)});
  return &added;
}

const ng_tensor* Call::add_bools(const char* name, OptionalTensor tensor) {
  if (!tensor) return nullptr;
  require_device(name, *tensor);
  const ng_tensor& added = arguments_.add(name, Access::kRead, view_of_bools(name, *tensor));
  slots_.push_back({std::move(tensor), {}, {}, {}, false});
  return &added;
}

ng_tensor* Call::add_output(const char* name, OptionalTensor tensor, const ng_tensor& layout, Use use) {
  if (tensor) return add(name, std::move(tensor), use);
  ng_tensor& added = arguments_.add(name, use.access, layout);
  slots_.push_back({{}, {}, {}, use, true});
  return &added;
}

void Call::add_scale(ng_tensor* data, const char* name, Tensor scale, Block block) {
  require_device(name, scale);
  const ng_tensor given = view_of(name, scale);
  std::ranges::copy(block, data->block);
  const ng_tensor wanted = scales_of(*data);
  if (given.rank != wanted.rank || !std::ranges::equal(given.shape, wanted.shape)) {
    refuse(name, " has shape ", shape_text(given), "; data of shape ", shape_text(*data), " needs ",
           shape_text(wanted));
  }
  data->scale = static_cast<float*>(given.data);
  data->scale_format = given.format;
  std::ranges::copy(given.strides, data->scale_strides);
  slot_of(data).scale = std::move(scale);
}

void Call::add_extra(ng_tensor* weights, OptionalTensor extra) {
  if (weights->format == NG_E2M1) {
    weights->global_scale = add("global_scale", std::move(extra));
  } else {
    weights->zero = add("zero", std::move(extra), {}, NG_INT8);
  }
}

const float* Call::add_scalar(const char* name, OptionalTensor tensor) {
  if (!tensor) return nullptr;
  const bool single = tensor->numel() == 1;
  const ng_tensor* added = add(name, std::move(tensor), {}, NG_FLOAT32);
  if (!single) refuse(name, " has shape ", shape_text(*added), "; it must hold one value");
  return static_cast<const float*>(added->data);
}

void Call::require_apart() const {
  try {
    arguments_.require_apart();
  } catch (const Error& error) {
    refuse(error.what());
  }
}

bool Call::stage() {
  if (std::ranges::none_of(slots_, [](const Slot& slot) { return slot.staged && slot.given; })) return false;
  require_apart();
  for (size_t index = 0; Argument & argument : arguments_.all()) {
    if (slots_[index++].staged) argument.tensor = contiguous_like(argument.tensor);
  }
  return true;
}

void Call::make_stand_ins() {
  for (size_t index = 0; Argument & argument : arguments_.all()) {
    Slot& slot = slots_[index++];
    if (!slot.staged) continue;
    const Tensor& stand_in = slot.stand_in.emplace(allocate(argument.tensor, device_));
    // The rows that the device will not write make the round trip.
    if (slot.given && (!is_written(slot.use) || slot.use.skips_rows)) copy(*slot.given, stand_in);
  }
}

void Call::copy_back() {
  for (const Slot& slot : slots_) {
    if (slot.given && slot.stand_in && is_written(slot.use)) copy(*slot.stand_in, *slot.given);
  }
}

void* Call::allocate_workspace(void* call, size_t bytes) noexcept {
  try {
    Call& self = *static_cast<Call*>(call);
    if (is_current_gpu(self.device_)) return (self.raw_workspace_ = allocate_on_current_gpu(bytes)).get();
    ng_tensor layout = contiguous(NG_E4M3, {static_cast<int64_t>(bytes)});
    self.workspace_ = allocate(layout, self.device_);
    return layout.data;
  } catch (...) {
    return nullptr;  // the C ABI reports it
  }
}

Call::Slot& Call::slot_of(const ng_tensor* view) {
  const auto all = arguments_.all();
  return slots_.at(std::ranges::find(all, view, [](const Argument& argument) { return &argument.tensor; }) -
                   all.begin());
}

Tensor Call::result(const ng_tensor* output) {
  Slot& slot = slot_of(output);
  return std::move(slot.given ? slot.given : slot.stand_in)
      .value();  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace ng::binding
