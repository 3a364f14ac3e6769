// Routing, alone and in a whole MoE block.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "experts.hpp"

namespace ng::binding {
namespace {

std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t scoring, bool renormalize,
                                 const OptionalTensor& bias, int64_t groups, int64_t top_groups, double scale,
                                 int64_t group_scoring) {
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
                           .top_groups = to_int32("top_groups", top_groups),
                           .group_scoring = group_scoring};
  call.run(args, ng_route);
  return {call.result(args.weights), call.result(args.ids)};
}

const std::string kBlockSchema =
    "Tensor router, int top_k, int scoring, bool renormalize, Tensor? bias, int groups, int top_groups, "
    "float scale, int group_scoring, Tensor? logit_bias, " +
    weights_schema() + ", " + weights_schema("shared_", true) +
    ", Tensor? shared_gate=None, Tensor? logits=None, Tensor? expert_map=None, Tensor? add=None, Tensor? "
    "padding=None, " +
    kOptionsSchema + ", " + settings_schema() + ", " + settings_schema("shared_") + ", " + extras_schema() +
    ", " + extras_schema("shared_");
const Schema kPlainSchema("moe_block", "Tensor x, " + kBlockSchema);
const Schema kRoutingSchema("moe_block_routing",
                            "Tensor x, Tensor(b!) weights, Tensor(c!) ids, " + kBlockSchema);

void fill_block(ng_moe_block_args& args, PlannedCall& call) {
  constexpr Use kTokens{Access::kReadOrOut, Rows::kAligned}, kWeights{.rows = Rows::kAligned};
  args.x = call.add("x", call.leader, kTokens);
  if (args.x->format != NG_BFLOAT16 && args.x->format != NG_FLOAT16)
    refuse("x has dtype ", dtype_name(call.leader), "; it must be bfloat16 or float16");
  auto router = call.take<Tensor>();
  args.top_k = call.take_int("top_k");
  args.scoring = call.take_int("scoring");
  args.renormalize = call.take<bool>() ? 1 : 0;
  args.bias = call.take_optional("bias");
  args.groups = call.take_int("groups");
  args.top_groups = call.take_int("top_groups");
  args.scale = call.scale.hold(call.take<double>());
  args.group_scoring = call.take_int("group_scoring");
  args.logit_bias = call.take_optional("logit_bias");
  take_weights(call.experts, call);
  take_optional_weights(call.shared, call);
  args.shared_gate = call.take_optional("shared_gate", kWeights);
  args.logits = call.take_optional("logits");
  // Beside logits only its shape is read, so no layout calls for a copy.
  args.router = call.add("router", std::move(router), args.logits == nullptr ? kWeights : Use{});
  args.expert_map = call.take_optional("expert_map");
  args.add = call.take_optional("add", kTokens);
  args.padding = call.add_bools("padding", call.take<OptionalTensor>());
  args.options = call.take_options();
  for (HeldExperts* experts : {&call.experts, &call.shared})
    add_token_scale(*experts, call, take_settings(*experts, call));
  for (HeldExperts* experts : {&call.experts, &call.shared}) take_extras(*experts, call);
  args.experts = &call.experts.args;
  args.shared = call.shared.gate_up != nullptr ? &call.shared.args : nullptr;
  args.out = call.add_output("out", call.out, result_like(*args.x, args.x->format),
                             {Access::kWrite, Rows::kAligned});
}

void fill_block_with_routing(ng_moe_block_args& args, PlannedCall& call) {
  args.weights = call.add("weights", call.take<Tensor>(), {Access::kWrite});
  args.ids = call.add("ids", call.take<Tensor>(), {Access::kWrite});
  fill_block(args, call);
}

template <const Schema& schema, auto fill>
using BlockOps = PlannedOps<schema, fill, ng_moe_block, ng_moe_block_workspace, ng_moe_block_plans>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  ops.def(
      "route(Tensor logits, int top_k, int scoring, bool renormalize, Tensor? bias=None, int groups=1, "
      "int top_groups=1, float scale=1.0, int group_scoring=0) -> (Tensor, Tensor)");
  kPlainSchema.define(ops);
  kRoutingSchema.define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("route", TORCH_BOX(&route));
  BlockOps<kPlainSchema, fill_block>::implement(ops);
  BlockOps<kRoutingSchema, fill_block_with_routing>::implement(ops);
}

}  // namespace ng::binding
