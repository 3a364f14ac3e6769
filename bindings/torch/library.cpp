// The op namespace, and the ops that take no tensor. Devices are numbered as in the C ABI.
#include <torch/csrc/stable/library.h>

#include <string>

#include "runtime.hpp"

namespace ng::binding {
namespace {

std::string version() { return ng_version(); }

void init(int64_t device) { check(ng_init(to_int32("device", device))); }

std::string describe_device(int64_t device) {
  const char* text = nullptr;
  check(ng_describe_device(to_int32("device", device), &text));
  return text;
}

}  // namespace

STABLE_TORCH_LIBRARY(narrowgauge, ops) {
  ops.def("version() -> str");
  ops.def("init(int device) -> ()");
  ops.def("describe_device(int device) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("version", TORCH_BOX(&version));
  ops.impl("init", TORCH_BOX(&init));
  ops.impl("describe_device", TORCH_BOX(&describe_device));
}

}  // namespace ng::binding
