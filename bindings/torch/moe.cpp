// The MoE layer, routed and masked.
#include <string>

#include "planned.hpp"

namespace ng::binding {
namespace {

struct WeightArguments {
  static std::string schema() {
    return "Tensor gate_up, Tensor gate_up_scale, Tensor down, Tensor down_scale";
  }

  Stack& stack;
  Tensor gate_up = stack.take<Tensor>();
  Tensor gate_up_scale = stack.take<Tensor>();
  Tensor down = stack.take<Tensor>();
  Tensor down_scale = stack.take<Tensor>();
};

// The end of both layers' arguments.
struct SettingArguments {
  static std::string schema() {
    return "int block_cols=128, int activation=0, float limit=0.0, Tensor? token_scale=None, "
           "Tensor? hidden_scale=None, " +
           OptionArguments::schema() + ", Tensor? x_scale=None, int x_block_rows=0, int x_block_cols=0";
  }

  Stack& stack;
  int64_t block_cols = stack.take<int64_t>();
  int64_t activation = stack.take<int64_t>();
  double limit = stack.take<double>();
  OptionalTensor token_scale = stack.take<OptionalTensor>();
  OptionalTensor hidden_scale = stack.take<OptionalTensor>();
  OptionArguments options{stack};
  OptionalTensor x_scale = stack.take<OptionalTensor>();
  Block x_block = stack.take_block();
};

// Among the blocks that expert weights may have, the columns tell the rows.
Block weight_block(const Tensor& data, const Tensor& scale, int64_t cols) {
  if (cols != NG_WHOLE_AXIS) return {holds_nibbles(data) ? 1 : cols, cols};
  return {scale.dim() == 3 && scale.size(1) > 1 ? 1 : NG_WHOLE_AXIS, cols};
}

// What the two layers share. `Base` is a PlannedCall.
template <class Base>
class LayerCall : public Base {
 protected:
  using Base::args_, Base::operands_, Base::staging_;

  LayerCall(const Tensor& x, const WeightArguments& weights, const SettingArguments& settings,
            const OptionalTensor& out, Staging::Written written)
      : Base("x", x, settings.options),
        x_(settings.x_scale ? operands_.quantized("x", x, "x.scale", *settings.x_scale, settings.x_block)
                            : operands_.view("x", x)),
        gate_up_(
            operands_.quantized("gate_up", weights.gate_up, "gate_up.scale", weights.gate_up_scale,
                                weight_block(weights.gate_up, weights.gate_up_scale, settings.block_cols))),
        down_(operands_.quantized("down", weights.down, "down.scale", weights.down_scale,
                                  weight_block(weights.down, weights.down_scale, settings.block_cols))),
        out_(out ? operands_.view("out", *out)
                 : result_like(x_, settings.x_scale ? NG_BFLOAT16 : x_.format)) {
    if (x_.format == NG_E4M3 && !settings.x_scale) {
      refuse("x has dtype float8_e4m3fn but no scales; it must be wrapped in a QTensor");
    }
    args_.x = &x_;
    args_.gate_up = &gate_up_;
    args_.down = &down_;
    args_.out = &out_;
    // One layer may be given both kinds of tokens, and quantised ones bring their own scales.
    if (!settings.x_scale) args_.token_scale = operands_.scalar("input_scales[0]", settings.token_scale);
    args_.hidden_scale = operands_.scalar("input_scales[1]", settings.hidden_scale);
    args_.activation = to_int32("activation", settings.activation);
    args_.limit = static_cast<float>(settings.limit);

    staging_.output(out, out_, Staging::Rows::kAligned, written);
    staging_.input("x", x, x_, Staging::Rows::kAligned, /*may_be_out=*/true);
    staging_.keep_apart("gate_up", gate_up_);
    staging_.keep_apart("down", down_);
    staging_.keep_apart("input_scales[0]", args_.token_scale);
    staging_.keep_apart("input_scales[1]", args_.hidden_scale);
  }

 private:
  ng_tensor x_, gate_up_, down_, out_;
};

class MoeCall : public LayerCall<PlannedCall<ng_moe_args, ng_moe_workspace, ng_moe_plans, ng_moe>> {
 public:
  static constexpr const char* kName = "moe";

  struct Arguments {
    static std::string schema() {
      return "Tensor x, Tensor weights, Tensor ids, " + WeightArguments::schema() +
             ", float routed_scale=1.0, Tensor? add=None, Tensor? expert_map=None, " +
             SettingArguments::schema();
    }

    Stack& stack;
    Tensor x = stack.take<Tensor>();
    Tensor weights = stack.take<Tensor>();
    Tensor ids = stack.take<Tensor>();
    WeightArguments experts{stack};
    double routed_scale = stack.take<double>();
    OptionalTensor add = stack.take<OptionalTensor>();
    OptionalTensor expert_map = stack.take<OptionalTensor>();
    SettingArguments settings{stack};
  };

  MoeCall(const Arguments& given, const OptionalTensor& out)
      : LayerCall(given.x, given.experts, given.settings, out, Staging::Written::kWhole),
        weights_(operands_.view("weights", given.weights)),
        ids_(operands_.view("ids", given.ids)),
        expert_map_(operands_.view("expert_map", given.expert_map)),
        add_(operands_.view("add", given.add)),
        routed_scale_(static_cast<float>(given.routed_scale)) {
    args_.weights = &weights_;
    args_.ids = &ids_;
    args_.expert_map = if_present(expert_map_);
    args_.add = if_present(add_);
    args_.routed_scale = &routed_scale_;

    if (given.add) staging_.input("add", *given.add, add_, Staging::Rows::kAligned, /*may_be_out=*/true);
    staging_.keep_apart("weights", weights_);
    staging_.keep_apart("ids", ids_);
    staging_.keep_apart("expert_map", expert_map_);
  }

 private:
  ng_tensor weights_, ids_, expert_map_, add_;
  float routed_scale_;
};

class MaskedMoeCall
    : public LayerCall<
          PlannedCall<ng_masked_moe_args, ng_masked_moe_workspace, ng_masked_moe_plans, ng_masked_moe>> {
 public:
  static constexpr const char* kName = "masked_moe";

  struct Arguments {
    static std::string schema() {
      return "Tensor x, Tensor counts, " + WeightArguments::schema() + ", " + SettingArguments::schema();
    }

    Stack& stack;
    Tensor x = stack.take<Tensor>();
    Tensor counts = stack.take<Tensor>();
    WeightArguments experts{stack};
    SettingArguments settings{stack};
  };

  MaskedMoeCall(const Arguments& given, const OptionalTensor& out)
      : LayerCall(given.x, given.experts, given.settings, out, Staging::Written::kSomeRows),
        counts_(operands_.view("counts", given.counts)) {
    args_.counts = &counts_;
    staging_.keep_apart("counts", counts_);
  }

 private:
  ng_tensor counts_;
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  PlannedOps<MoeCall>::define(ops);
  PlannedOps<MaskedMoeCall>::define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  PlannedOps<MoeCall>::implement(ops);
  PlannedOps<MaskedMoeCall>::implement(ops);
}

}  // namespace ng::binding
