// The MoE layer, routed and masked.
#include "planned.hpp"

namespace ng::binding {
namespace {

const std::string kWeightsSchema =
    "Tensor gate_up, Tensor gate_up_scale, int gate_up_layout, Tensor down, Tensor down_scale, int "
    "down_layout, ";

void fill_weights(auto& args, PlannedCall& call) {
  args.gate_up = call.take_quantized("gate_up", "gate_up.scale", call.take<Tensor>());
  args.down = call.take_quantized("down", "down.scale", call.take<Tensor>());
}

const std::string kRestSchema =
    "int activation=0, float limit=0.0, Tensor? token_scale=None, Tensor? hidden_scale=None, " +
    kOptionsSchema + ", Tensor? x_scale=None, int x_layout=0";

// Even an argument that is left out costs time, so calls with these have ops of their own.
const std::string kExtrasSchema =
    ", Tensor? gate_up_bias=None, Tensor? down_bias=None, float? alpha=None, float? beta=None";

// One value is a scalar, and more are one for each expert.
void fill_static_scale(const float*& one, const ng_tensor*& each, const char* name, OptionalTensor scale,
                       PlannedCall& call) {
  if (scale && scale->numel() != 1) {
    each = call.add(name, std::move(scale));
  } else {
    one = call.add_scalar(name, std::move(scale));
  }
}

void fill_flags(ng_expert_extras& extras, ActivationCode code) {
  extras.size = sizeof extras;
  extras.limit_after = code.has(Flag::kLimitAfter);
  extras.interleaved = code.has(Flag::kInterleaved);
  extras.ungated = code.has(Flag::kUngated);
  extras.weight_on_input = code.has(Flag::kWeightOnInput);
}

template <class Args, void (*fill)(Args&, PlannedCall&)>
void fill_with_extras(Args& args, PlannedCall& call) {
  fill(args, call);
  call.extras.gate_up_bias = call.take_optional("biases[0]");
  call.extras.down_bias = call.take_optional("biases[1]");
  call.extras.alpha = call.alpha.hold(call.take<std::optional<double>>());
  call.extras.beta = call.beta.hold(call.take<std::optional<double>>());
}

void fill_rest(auto& args, PlannedCall& call, bool skips_rows) {
  const ActivationCode code{call.take_int("activation")};
  args.activation = code.activation();
  args.limit = call.take_float();
  auto token_scale = call.take<OptionalTensor>();
  fill_static_scale(args.hidden_scale, call.extras.hidden_scales, "input_scales[1]",
                    call.take<OptionalTensor>(), call);
  args.options = call.take_options();
  args.x =
      call.take_quantized<OptionalTensor>("x", "x.scale", call.leader, {Access::kReadOrOut, Rows::kAligned});
  const bool quantized = args.x->block[0] != 0;
  if (args.x->format == NG_E4M3 && !quantized) {
    refuse("x has dtype float8_e4m3fn but no scales; it must be wrapped in a QTensor");
  }
  // One layer may be given both kinds of tokens, and quantised ones bring their own scales.
  if (!quantized) {
    fill_static_scale(args.token_scale, call.extras.token_scales, "input_scales[0]", std::move(token_scale),
                      call);
  }
  fill_flags(call.extras, code);
  args.extras = &call.extras;
  args.out = call.add_output("out", call.out, result_like(*args.x, quantized ? NG_BFLOAT16 : args.x->format),
                             {Access::kWrite, Rows::kAligned, skips_rows});
}

const Schema kMoeSchema("moe", "Tensor x, Tensor weights, Tensor ids, " + kWeightsSchema +
                                   "float routed_scale=1.0, Tensor? add=None, Tensor? expert_map=None, " +
                                   kRestSchema);

void fill_moe(ng_moe_args& args, PlannedCall& call) {
  args.weights = call.add("weights", call.take<Tensor>());
  args.ids = call.add("ids", call.take<Tensor>());
  fill_weights(args, call);
  args.routed_scale = call.routed_scale.hold(call.take<double>());
  args.add = call.take_optional("add", {Access::kReadOrOut, Rows::kAligned});
  args.expert_map = call.take_optional("expert_map");
  fill_rest(args, call, /*skips_rows=*/false);
}

const Schema kMaskedMoeSchema("masked_moe", "Tensor x, Tensor counts, " + kWeightsSchema + kRestSchema);

void fill_masked_moe(ng_masked_moe_args& args, PlannedCall& call) {
  args.counts = call.add("counts", call.take<Tensor>());
  fill_weights(args, call);
  fill_rest(args, call, /*skips_rows=*/true);
}

const Schema kMoeExtrasSchema("moe_extras", kMoeSchema.arguments + kExtrasSchema);
const Schema kMaskedMoeExtrasSchema("masked_moe_extras", kMaskedMoeSchema.arguments + kExtrasSchema);

template <const Schema& schema, auto fill>
using Moe = PlannedOps<schema, fill, ng_moe, ng_moe_workspace, ng_moe_plans>;
template <const Schema& schema, auto fill>
using MaskedMoe = PlannedOps<schema, fill, ng_masked_moe, ng_masked_moe_workspace, ng_masked_moe_plans>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  kMoeSchema.define(ops);
  kMoeExtrasSchema.define(ops);
  kMaskedMoeSchema.define(ops);
  kMaskedMoeExtrasSchema.define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  Moe<kMoeSchema, fill_moe>::implement(ops);
  Moe<kMoeExtrasSchema, fill_with_extras<ng_moe_args, fill_moe>>::implement(ops);
  MaskedMoe<kMaskedMoeSchema, fill_masked_moe>::implement(ops);
  MaskedMoe<kMaskedMoeExtrasSchema, fill_with_extras<ng_masked_moe_args, fill_masked_moe>>::implement(ops);
}

}  // namespace ng::binding
