// The router.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {
namespace {

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t scoring, bool renormalize,
                                 const OptionalTensor& bias, int64_t groups, int64_t top_groups,
                                 double scale) {
  const Operands operands("logits", logits);
  const ng_tensor logits_view = operands.view("logits", logits);
  const ng_tensor bias_view = operands.view("bias", bias);
  const auto factor = static_cast<float>(scale);

  ng_tensor weights = contiguous(NG_FLOAT32, {logits_view.shape[0], top_k});
  ng_tensor ids = contiguous(NG_INT32, {logits_view.shape[0], top_k});
  std::tuple results{materialize(weights, operands.device()), materialize(ids, operands.device())};

  ng_route_args args{};
  args.size = sizeof args;
  args.logits = &logits_view;
  args.bias = if_present(bias_view);
  args.weights = &weights;
  args.ids = &ids;
  args.scale = &factor;
  args.scoring = to_int32("scoring", scoring);
  args.renormalize = renormalize ? 1 : 0;
  args.groups = to_int32("groups", groups);
  args.top_groups = to_int32("top_groups", top_groups);
  check(ng_route(&args, Context(operands.device(), 0).get()));
  return results;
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
