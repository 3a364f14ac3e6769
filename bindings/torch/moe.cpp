// The MoE layer, routed and masked.
#include "experts.hpp"

namespace ng::binding {
namespace {

const std::string kRestSchema =
    settings_schema() + ", " + kOptionsSchema + ", Tensor? x_scale=None, int x_layout=0";

constexpr Use kTokens{Access::kReadOrOut, Rows::kAligned};

// Even an argument that is left out costs time, so calls with extras have ops of their own, as do those with
// no setting at all.
template <class Args, void (*fill)(Args&, PlannedCall&)>
void fill_with_extras(Args& args, PlannedCall& call) {
  fill(args, call);
  take_extras(call.experts, call);
}

bool is_quantized(const ng_tensor& x) { return x.block[0] != 0; }

// Once the stack has given up the tokens and the experts.
void finish(auto& args, PlannedCall& call, bool skips_rows) {
  const bool quantized = is_quantized(*args.x);
  if (args.x->format == NG_E4M3 && !quantized) {
    refuse("x has dtype float8_e4m3fn but no scales; it must be wrapped in a QTensor");
  }
  const ng_experts& experts = call.experts.args;
  args.gate_up = experts.gate_up;
  args.down = experts.down;
  args.token_scale = experts.token_scale;
  args.hidden_scale = experts.hidden_scale;
  args.activation = experts.activation;
  args.limit = experts.limit;
  args.extras = experts.extras;
  args.out = call.add_output("out", call.out, result_like(*args.x, quantized ? NG_BFLOAT16 : args.x->format),
                             {Access::kWrite, Rows::kAligned, skips_rows});
}

void fill_rest(auto& args, PlannedCall& call, bool skips_rows) {
  OptionalTensor token_scale = take_settings(call.experts, call);
  args.options = call.take_options();
  args.x = call.take_quantized<OptionalTensor>("x", "x.scale", call.leader, kTokens);
  // One layer may be given both kinds of tokens, and quantised ones bring their own scales.
  if (!is_quantized(*args.x)) add_token_scale(call.experts, call, std::move(token_scale));
  finish(args, call, skips_rows);
}

void take_routing_and_weights(ng_moe_args& args, PlannedCall& call) {
  args.weights = call.add("weights", call.take<Tensor>());
  args.ids = call.add("ids", call.take<Tensor>());
  take_weights(call.experts, call);
}

const Schema kPlainMoeSchema("moe_plain", "Tensor x, Tensor weights, Tensor ids, " + weights_schema());

void fill_plain_moe(ng_moe_args& args, PlannedCall& call) {
  take_routing_and_weights(args, call);
  args.x = call.add("x", call.leader, kTokens);
  finish(args, call, /*skips_rows=*/false);
}

const Schema kMoeSchema("moe", kPlainMoeSchema.arguments +
                                   ", float routed_scale=1.0, Tensor? add=None, Tensor? expert_map=None, " +
                                   kRestSchema);

void fill_moe(ng_moe_args& args, PlannedCall& call) {
  take_routing_and_weights(args, call);
  args.routed_scale = call.scale.hold(call.take<double>());
  args.add = call.take_optional("add", {Access::kReadOrOut, Rows::kAligned});
  args.expert_map = call.take_optional("expert_map");
  fill_rest(args, call, /*skips_rows=*/false);
}

const Schema kMaskedMoeSchema("masked_moe",
                              "Tensor x, Tensor counts, " + weights_schema() + ", " + kRestSchema);

void fill_masked_moe(ng_masked_moe_args& args, PlannedCall& call) {
  args.counts = call.add("counts", call.take<Tensor>());
  take_weights(call.experts, call);
  fill_rest(args, call, /*skips_rows=*/true);
}

const Schema kMoeExtrasSchema("moe_extras", kMoeSchema.arguments + ", " + extras_schema());
const Schema kMaskedMoeExtrasSchema("masked_moe_extras", kMaskedMoeSchema.arguments + ", " + extras_schema());

template <const Schema& schema, auto fill>
using Moe = PlannedOps<schema, fill, ng_moe, ng_moe_workspace, ng_moe_plans>;
template <const Schema& schema, auto fill>
using MaskedMoe = PlannedOps<schema, fill, ng_masked_moe, ng_masked_moe_workspace, ng_masked_moe_plans>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  kPlainMoeSchema.define(ops);
  kMoeSchema.define(ops);
  kMoeExtrasSchema.define(ops);
  kMaskedMoeSchema.define(ops);
  kMaskedMoeExtrasSchema.define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  Moe<kPlainMoeSchema, fill_plain_moe>::implement(ops);
  Moe<kMoeSchema, fill_moe>::implement(ops);
  Moe<kMoeExtrasSchema, fill_with_extras<ng_moe_args, fill_moe>>::implement(ops);
  MaskedMoe<kMaskedMoeSchema, fill_masked_moe>::implement(ops);
  MaskedMoe<kMaskedMoeExtrasSchema, fill_with_extras<ng_masked_moe_args, fill_masked_moe>>::implement(ops);
}

}  // namespace ng::binding
