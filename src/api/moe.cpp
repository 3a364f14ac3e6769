// ng_moe, ng_masked_moe and their queries.
#include "api/boundary.hpp"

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

// The fields that both layers' arguments have.
Experts read_experts(const auto& args, Reader& read, const Tensor& x) {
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
  require_shape(gate_up, shape("[E, 2I, H]", {down.groups, 2 * down.cols, down.rows}));
  require_aligned_rows(gate_up);
  require_aligned_rows(down);
  return {.gate_up = gate_up,
          .down = down,
          .token_scaling = read.input_scaling(x, gate_up, args.token_scale, "token_scale"),
          .hidden_scale = read.static_scale(args.hidden_scale, "hidden_scale"),
          .activation = read_activation(args.activation, args.limit)};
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
  const Experts experts = read_experts(args, read, x);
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
  return {experts, x, weights, ids, expert_map, add, out, routed_scale, read_options(args.options)};
}

MaskedMoeProblem read_masked_moe(const ng_masked_moe_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kActivations, any_shape(3), Access::kReadOrOut);
  const Experts experts = read_experts(args, read, x);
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
