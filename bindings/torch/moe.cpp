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

void fill_rest(auto& args, PlannedCall& call, bool skips_rows) {
  args.activation = call.take_int("activation");
  args.limit = call.take_float();
  auto token_scale = call.take<OptionalTensor>();
  args.hidden_scale = call.add_scalar("input_scales[1]", call.take<OptionalTensor>());
  args.options = call.take_options();
  args.x =
      call.take_quantized<OptionalTensor>("x", "x.scale", call.leader, {Access::kReadOrOut, Rows::kAligned});
  const bool quantized = args.x->block[0] != 0;
  if (args.x->format == NG_E4M3 && !quantized) {
    refuse("x has dtype float8_e4m3fn but no scales; it must be wrapped in a QTensor");
  }
  // One layer may be given both kinds of tokens, and quantised ones bring their own scales.
  if (!quantized) args.token_scale = call.add_scalar("input_scales[0]", std::move(token_scale));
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
  args.routed_scale = &(call.factor = call.take_float());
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

using Moe = PlannedOps<kMoeSchema, fill_moe, ng_moe, ng_moe_workspace, ng_moe_plans>;
using MaskedMoe = PlannedOps<kMaskedMoeSchema, fill_masked_moe, ng_masked_moe, ng_masked_moe_workspace,
                             ng_masked_moe_plans>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  kMoeSchema.define(ops);
  kMaskedMoeSchema.define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  Moe::implement(ops);
  MaskedMoe::implement(ops);
}

}  // namespace ng::binding
