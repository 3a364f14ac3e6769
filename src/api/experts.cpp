#include "api/experts.hpp"

#include "api/sized.hpp"

namespace ng::api {
namespace {

Tensor read_expert_weights(const ng_tensor* given, const char* name, Reader& read) {
  const Tensor weights = read.tensor(given, name, kWeights, any_shape(3));
  const auto [height, width] = weights.block;
  require(weights.format != WeightFormat::kFp8 || (height == kScaleBlock) == (width == kScaleBlock), name,
          " has block (", height, ", ", width,
          "); FP8 expert weights must have 128 x 128 blocks, a scale per row (1, -1) or per expert (-1, -1)");
  return weights;
}

// `one` is the argument with a single value, and `each` that with a value for each expert.
StaticScale read_static_scale(const float* one, const char* one_name, const ng_tensor* each,
                              const char* each_name, int64_t experts, Reader& read) {
  if (each == nullptr) return read.static_scale(one, one_name);
  require(one == nullptr, one_name, " and ", each_name, " are both set; at most one may be");
  const Tensor scales = read.tensor(each, each_name, only(NG_FLOAT32), shape("[E]", {experts}));
  // A query may leave the data out, and must still plan for a static scale.
  static constexpr float kUnread = 0.0F;
  return {scales.data == nullptr ? &kUnread : static_cast<const float*>(scales.data),
          experts > 1 ? scales.col_stride : 0};
}

Activation read_expert_activation(const ng_experts& args, const ng_expert_extras& extras) {
  Activation activation =
      read_activation(args.activation, args.limit, extras.limit_after != 0, extras.alpha, extras.beta);
  activation.gated = extras.ungated == 0;
  require(activation.gated || args.activation <= NG_RELU2, "the experts are ungated and activation is ",
          args.activation, "; swiglu_oai (4) and situ (5) need a gate");
  require(activation.gated || extras.interleaved == 0,
          "the experts are ungated and interleaved; only gate and up rows can alternate");
  return activation;
}

}  // namespace

ng_expert_extras read_extras(const ng_expert_extras* given) {
  return given == nullptr ? ng_expert_extras{} : read_sized(given, "extras");
}

Experts read_experts(const ng_experts& args, const ng_expert_extras& extras, Reader& read, const Tensor& x) {
  const Tensor gate_up = read_expert_weights(args.gate_up, "gate_up", read);
  const Tensor down = read_expert_weights(args.down, "down", read);
  require(down.dtype == gate_up.dtype, "down has dtype ", info_of(down.dtype).name,
          "; it must have gate_up's dtype, ", info_of(gate_up.dtype).name);
  require(down.block[1] == gate_up.block[1], "down has block (", down.block[0], ", ", down.block[1],
          ") and gate_up has block (", gate_up.block[0], ", ", gate_up.block[1],
          "); they must be the same, or else one per row and the other per expert");
  require_group_count(down, "experts");
  require_depth(down, down.rows, "hidden size H");
  require_depth(down, down.cols, "intermediate size I");
  const Activation activation = read_expert_activation(args, extras);
  const int64_t experts = down.groups, up_rows = (activation.gated ? 2 : 1) * down.cols;
  require_shape(gate_up, shape(activation.gated ? "[E, 2I, H]" : "[E, I, H]", {experts, up_rows, down.rows}));
  require(extras.interleaved == 0 || gate_up.block[0] != kScaleBlock,
          "gate_up is interleaved and has block (128, 128); interleaved rows must not be in such blocks");
  require_aligned_rows(gate_up);
  require_aligned_rows(down);
  const StaticScale token_scale =
      read_static_scale(args.token_scale, "token_scale", extras.token_scales, "token_scales", experts, read);
  const bool weight_only = extras.weight_only != 0;
  require(!weight_only || (args.hidden_scale == nullptr && extras.hidden_scales == nullptr),
          "the call is weight-only (quantize_inputs=False) and hidden_scale is set; nothing would be "
          "quantised with it");
  if (!weight_only) require_takes_e4m3(down);
  return {.gate_up = gate_up,
          .down = down,
          .token_scaling =
              input_scaling(x, gate_up, token_scale,
                            extras.token_scales == nullptr ? "token_scale" : "token_scales", weight_only),
          .hidden_scale = read_static_scale(args.hidden_scale, "hidden_scale", extras.hidden_scales,
                                            "hidden_scales", experts, read),
          .activation = activation,
          .gate_up_bias = read.optional(extras.gate_up_bias, "gate_up_bias", kFloats,
                                        shape(activation.gated ? "[E, 2I]" : "[E, I]", {experts, up_rows})),
          .down_bias =
              read.optional(extras.down_bias, "down_bias", kFloats, shape("[E, H]", {experts, down.rows})),
          .interleaved = extras.interleaved != 0};
}

Tensor read_out(const ng_tensor* given, Reader& read, const Tensor& x, const Shape& tokens) {
  require_shape(x, tokens);
  const Tensor out =
      read.tensor(given, "out", only(x.has_scales() ? NG_BFLOAT16 : x.dtype), tokens, Access::kWrite);
  require_aligned_rows(x);
  require_aligned_rows(out);
  read.touches_nothing = out.empty();
  return out;
}

}  // namespace ng::api
