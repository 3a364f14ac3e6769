// ng_moe, ng_masked_moe and their queries.
#include "api/boundary.hpp"
#include "api/experts.hpp"

namespace ng::api {
namespace {

// The fields that both layers' arguments have.
ng_experts experts_of(const auto& args) {
  return {sizeof(ng_experts), args.gate_up,    args.down,  args.token_scale,
          args.hidden_scale,  args.activation, args.limit, args.extras};
}

MoeProblem read_moe(const ng_moe_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kActivations, any_shape(2), Access::kReadOrOut);
  const ng_expert_extras extras = read_extras(args.extras);
  const Experts experts = read_experts(experts_of(args), extras, read, x);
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
  const Experts experts = read_experts(experts_of(args), extras, read, x);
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
