// ng_moe, ng_masked_moe and their queries.
#include "api/boundary.hpp"
#include "api/sized.hpp"

namespace ng::api {
namespace {

Tensor read_expert_weights(const ng_tensor* given, const char* name, Reader& read) {
  const Tensor weights = read.tensor(given, name, kWeights, any_shape(3));
  const auto [height, width] = weights.block;
  require(is_group_scaled(weights.format) || (height == kScaleBlock) == (width == kScaleBlock), name,
          " has block (", height, ", ", width, "); ", info_of(weights.format).name,
          " expert weights must have 128 x 128 blocks, a scale per row (1, -1) or per expert (-1, -1)");
  return weights;
}

ng_expert_extras read_extras(const ng_expert_extras* given) {
  return given == nullptr ? ng_expert_extras{} : read_sized(given, "extras");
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

Activation read_expert_activation(const auto& args, const ng_expert_extras& extras) {
  Activation activation =
      read_activation(args.activation, args.limit, extras.limit_after != 0, extras.alpha, extras.beta);
  activation.gated = extras.ungated == 0;
  require(activation.gated || args.activation <= NG_RELU2, "the experts are ungated and activation is ",
          args.activation, "; swiglu_oai (4) and situ (5) need a gate");
  require(activation.gated || extras.interleaved == 0,
          "the experts are ungated and interleaved; only gate and up rows can alternate");
  return activation;
}

// The fields that both layers' arguments have.
Experts read_experts(const auto& args, const ng_expert_extras& extras, Reader& read, const Tensor& x) {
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
  return {.gate_up = gate_up,
          .down = down,
          .token_scaling = input_scaling(x, gate_up, token_scale,
                                         extras.token_scales == nullptr ? "token_scale" : "token_scales"),
          .hidden_scale = read_static_scale(args.hidden_scale, "hidden_scale", extras.hidden_scales,
                                            "hidden_scales", experts, read),
          .activation = activation,
          .gate_up_bias = read.optional(extras.gate_up_bias, "gate_up_bias", kFloats,
                                        shape(activation.gated ? "[E, 2I]" : "[E, I]", {experts, up_rows})),
          .down_bias =
              read.optional(extras.down_bias, "down_bias", kFloats, shape("[E, H]", {experts, down.rows})),
          .interleaved = extras.interleaved != 0};
}

// `tokens` is the shape that x must have.
Tensor read_out(const ng_tensor* given, Reader& read, const Tensor& x, const Shape& tokens) {
  require_shape(x, tokens);
  const Tensor out =
      read.tensor(given, "out", only(x.has_scales() ? NG_BFLOAT16 : x.dtype), tokens, Access::kWrite);
  require_aligned_rows(x);
  require_aligned_rows(out);
  read.touches_nothing = out.empty();
  return out;
}

MoeProblem read_moe(const ng_moe_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kActivations, any_shape(2), Access::kReadOrOut);
  const ng_expert_extras extras = read_extras(args.extras);
  const Experts experts = read_experts(args, extras, read, x);
  const Tensor ids = read.tensor(args.ids, "ids", kIndices, any_shape(2));
  const int64_t top_k = ids.cols;
  require(top_k >= 1 && top_k <= kMaxTopK, "ids has top_k = ", top_k, " columns; top_k must be 1 to ",
          kMaxTopK);
  require(x.rows * top_k <= INT32_MAX, "x has ", x.rows, " tokens and top_k is ", top_k,
          "; T x top_k must be below 2^31");
  const Shape tokens = shape("[T, H]", {x.rows, experts.hidden()});
  const Shape choices = shape("[T, top_k]", {x.rows, top_k});
  const Tensor out = read_out(args.out, read, x, tokens);
  require_shape(ids, choices);
  const Tensor weights = read.tensor(args.weights, "weights", kFloats, choices);
  const Tensor expert_map = read.optional(args.expert_map, "expert_map", kIndices, any_shape(1));
  require(args.expert_map == nullptr || expert_map.present(),
          "expert_map has length 0; it must have an entry for each global expert");
  const Tensor add = read.optional(args.add, "add", only(out.dtype), tokens, Access::kReadOrOut);
  require_aligned_rows(add);
  const float routed_scale = args.routed_scale == nullptr ? 1.0F : *args.routed_scale;
  return {experts,
          x,
          weights,
          ids,
          expert_map,
          add,
          out,
          routed_scale,
          read_options(args.options),
          extras.weight_on_input != 0};
}

MaskedMoeProblem read_masked_moe(const ng_masked_moe_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kActivations, any_shape(3), Access::kReadOrOut);
  const ng_expert_extras extras = read_extras(args.extras);
  require(extras.weight_on_input == 0,
          "weight_on_input is set; a masked layer has no router weights, so the caller must apply them and "
          "clear it");
  const Experts experts = read_experts(args, extras, read, x);
  const Tensor counts = read.tensor(args.counts, "counts", kIndices, shape("[E]", {experts.experts()}));
  const Tensor out =
      read_out(args.out, read, x, shape("[E, C, H]", {experts.experts(), x.rows, experts.hidden()}));
  require_countable_rows(x);
  return {experts, x, counts, out, read_options(args.options)};
}

}  // namespace
}  // namespace ng::api

ng_status ng_moe_workspace(const ng_moe_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_moe, args, device, bytes);
}

ng_status ng_moe_plans(const ng_moe_args* args, int32_t device, const char** text) {
  return ng::api::query_plans(ng::api::read_moe, args, device, text);
}

ng_status ng_moe(const ng_moe_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_moe, args, context);
}

ng_status ng_masked_moe_workspace(const ng_masked_moe_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_masked_moe, args, device, bytes);
}

ng_status ng_masked_moe_plans(const ng_masked_moe_args* args, int32_t device, const char** text) {
  return ng::api::query_plans(ng::api::read_masked_moe, args, device, text);
}

ng_status ng_masked_moe(const ng_masked_moe_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_masked_moe, args, context);
}
