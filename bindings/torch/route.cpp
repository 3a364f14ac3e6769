// The router.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "call.hpp"

namespace ng::binding {
namespace {

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t scoring, bool renormalize,
                                 const OptionalTensor& bias, int64_t groups, int64_t top_groups,
                                 double scale) {
  Call call("logits", logits);
  const ng_tensor* given = call.add("logits", logits);
  const auto factor = static_cast<float>(scale);
  const auto output = [&](const char* name, ng_format dtype) {
    return call.add_output(name, std::nullopt, contiguous(dtype, {given->shape[0], top_k}), {Access::kWrite});
  };
  const ng_route_args args{.size = sizeof args,
                           .logits = given,
                           .bias = call.add("bias", bias),
                           .weights = output("weights", NG_FLOAT32),
                           .ids = output("ids", NG_INT32),
                           .scale = &factor,
                           .scoring = to_int32("scoring", scoring),
                           .renormalize = renormalize ? 1 : 0,
                           .groups = to_int32("groups", groups),
                           .top_groups = to_int32("top_groups", top_groups)};
  call.run(args, ng_route);
  return {call.result(args.weights), call.result(args.ids)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  ops.def(
      "route(Tensor logits, int top_k, int scoring, bool renormalize, Tensor? bias, int groups, "
      "int top_groups, float scale) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("route", TORCH_BOX(&route));
}

}  // namespace ng::binding
