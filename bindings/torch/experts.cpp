#include "experts.hpp"

namespace ng::binding {
namespace {

// One value is a scalar, and more are one for each expert.
void add_static_scale(const float*& one, const ng_tensor*& each, const char* name, OptionalTensor scale,
                      PlannedCall& call) {
  if (scale && scale->numel() != 1) {
    each = call.add(name, std::move(scale));
  } else {
    one = call.add_scalar(name, std::move(scale));
  }
}

template <class Given>
void take_weights_as(HeldExperts& experts, PlannedCall& call) {
  experts.args.size = sizeof experts.args;
  experts.args.gate_up = experts.gate_up =
      call.take_quantized<Given>("gate_up", "gate_up.scale", call.take<Given>());
  experts.args.down = experts.down = call.take_quantized<Given>("down", "down.scale", call.take<Given>());
}

}  // namespace

std::string weights_schema(const std::string& prefix, bool optional) {
  const char *type = optional ? "Tensor? " : "Tensor ", *none = optional ? "=None" : "",
             *zero = optional ? "=0" : "";
  const auto one = [&](const std::string& name) {
    return concat(type, name, none, ", ", type, name, "_scale", none, ", int ", name, "_layout", zero);
  };
  return one(prefix + "gate_up") + ", " + one(prefix + "down");
}

std::string settings_schema(const std::string& prefix) {
  return concat("int ", prefix, "activation=0, float ", prefix, "limit=0.0, Tensor? ", prefix,
                "token_scale=None, Tensor? ", prefix, "hidden_scale=None");
}

std::string extras_schema(const std::string& prefix) {
  return concat("Tensor? ", prefix, "gate_up_bias=None, Tensor? ", prefix, "down_bias=None, float? ", prefix,
                "alpha=None, float? ", prefix, "beta=None, Tensor? ", prefix, "gate_up_extra=None, Tensor? ",
                prefix, "down_extra=None");
}

void take_weights(HeldExperts& experts, PlannedCall& call) { take_weights_as<Tensor>(experts, call); }

void take_optional_weights(HeldExperts& experts, PlannedCall& call) {
  take_weights_as<OptionalTensor>(experts, call);
}

OptionalTensor take_settings(HeldExperts& experts, PlannedCall& call) {
  ng_experts& args = experts.args;
  ng_expert_extras& extras = experts.extras;
  const ActivationCode code{call.take_int("activation")};
  args.activation = code.activation();
  args.limit = call.take_float();
  args.extras = &extras;
  extras.size = sizeof extras;
  extras.limit_after = code.has(Flag::kLimitAfter);
  extras.interleaved = code.has(Flag::kInterleaved);
  extras.ungated = code.has(Flag::kUngated);
  extras.weight_on_input = code.has(Flag::kWeightOnInput);
  extras.weight_only = code.has(Flag::kWeightOnly);
  auto token_scale = call.take<OptionalTensor>();
  add_static_scale(args.hidden_scale, extras.hidden_scales, "input_scales[1]", call.take<OptionalTensor>(),
                   call);
  return token_scale;
}

void add_token_scale(HeldExperts& experts, PlannedCall& call, OptionalTensor scale) {
  add_static_scale(experts.args.token_scale, experts.extras.token_scales, "input_scales[0]", std::move(scale),
                   call);
}

void take_extras(HeldExperts& experts, PlannedCall& call) {
  experts.extras.gate_up_bias = call.take_optional("biases[0]");
  experts.extras.down_bias = call.take_optional("biases[1]");
  experts.extras.alpha = experts.alpha.hold(call.take<std::optional<double>>());
  experts.extras.beta = experts.beta.hold(call.take<std::optional<double>>());
  for (ng_tensor* weights : {experts.gate_up, experts.down}) {
    auto extra = call.take<OptionalTensor>();
    if (weights != nullptr) call.add_extra(weights, std::move(extra));
  }
}

}  // namespace ng::binding
