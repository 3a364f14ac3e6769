// ng_route, and ng_moe_block with its queries.
#include "api/boundary.hpp"
#include "api/experts.hpp"

namespace ng::api {
namespace {

// The fields that both calls' arguments have. `source` is the argument that says how many experts there are.
RouteProblem read_routing(const auto& args, Reader& read, const View& logits, const char* source,
                          int64_t top_k) {
  const int64_t tokens = logits.rows;
  const int64_t experts = logits.cols;
  require(experts >= 1 && experts <= kMaxExperts, source, " has ", experts, " experts; it must have 1 to ",
          kMaxExperts);
  require(top_k >= 1 && top_k <= kMaxTopK, "top_k is ", top_k, "; it must be 1 to ", kMaxTopK);
  require(top_k <= experts, "top_k is ", top_k, "; it must not exceed the ", experts, " experts of ", source);
  require(tokens * top_k <= INT32_MAX, "there are ", tokens, " tokens and top_k is ", top_k,
          "; T x top_k must be below 2^31");
  require(args.scoring >= NG_SOFTMAX && args.scoring <= NG_SQRT_SOFTPLUS, "scoring is ", args.scoring,
          "; it must be NG_SOFTMAX (0), NG_SIGMOID (1) or NG_SQRT_SOFTPLUS (2)");
  require(args.group_scoring == NG_GROUP_TOP2 || args.group_scoring == NG_GROUP_MAX, "group_scoring is ",
          args.group_scoring, "; it must be NG_GROUP_TOP2 (0) or NG_GROUP_MAX (1)");
  const int groups = args.groups == 0 ? 1 : args.groups;
  const int top_groups = args.top_groups == 0 ? 1 : args.top_groups;
  require(groups >= 1 && experts % groups == 0, "groups is ", groups, "; it must be positive and divide the ",
          experts, " experts");
  require(top_groups >= 1 && top_groups <= groups, "top_groups is ", top_groups,
          "; it must be 1 to groups = ", groups);
  const int64_t candidates = experts / groups * top_groups;
  require(top_k <= candidates, "top_k is ", top_k, "; it must not exceed the ", candidates,
          " experts in top_groups = ", top_groups, " groups");
  return {.logits = logits,
          .bias = read.optional(args.bias, "bias", kFloats, shape("[E]", {experts})),
          .weights = {},
          .ids = {},
          .top_k = static_cast<int>(top_k),
          .scoring = static_cast<ng_scoring>(args.scoring),
          .group_scoring = static_cast<ng_group_scoring>(args.group_scoring),
          .renormalize = args.renormalize != 0,
          .groups = groups,
          .top_groups = top_groups,
          .scale = args.scale == nullptr ? 1.0F : *args.scale};
}

RouteProblem read_route(const ng_route_args& args, Reader& read) {
  const Tensor logits = read.tensor(args.logits, "logits", kFloats, any_shape(2));
  const Tensor weights = read.tensor(args.weights, "weights", only(NG_FLOAT32), any_shape(2), Access::kWrite);
  const Tensor ids = read.tensor(args.ids, "ids", only(NG_INT32), any_shape(2), Access::kWrite);
  RouteProblem problem = read_routing(args, read, logits, "logits", ids.cols);
  for (const Tensor* output : {&ids, &weights})
    require_shape(*output, shape("[T, top_k]", {logits.rows, ids.cols}));
  problem.weights = weights;
  problem.ids = ids;
  read.touches_nothing = logits.empty();
  read.ignores_workspace = true;
  return problem;
}

MoeProblem read_layer(const ng_experts* given, const char* name, Reader& read, const Tensor& x, int top_k) {
  const ng_experts args = read_sized(given, name);
  const ng_expert_extras extras = read_extras(args.extras);
  MoeProblem layer;
  static_cast<Experts&>(layer) = read_experts(args, extras, read, x);
  layer.x = x;
  layer.weights = {.dtype = NG_FLOAT32, .rows = x.rows, .cols = top_k};
  layer.ids = {.dtype = NG_INT32, .rows = x.rows, .cols = top_k};
  layer.weight_on_input = extras.weight_on_input != 0;
  return layer;
}

MoeProblem read_shared(const ng_moe_block_args& args, Reader& read, const Tensor& x) {
  MoeProblem shared;
  try {
    shared = read_layer(args.shared, "shared", read, x, 1);
  } catch (const Error& error) {
    fail(error.status(), "in shared, ", error.what());
  }
  require(shared.experts() == 1, "shared has ", shared.experts(), " experts; it must have 1");
  require(shared.hidden() == x.cols, "shared has H = ", shared.hidden(), "; it must be that of x, ", x.cols);
  require(!shared.weight_on_input, "shared has weight_on_input; its gate always multiplies its output");
  return shared;
}

BlockProblem read_block(const ng_moe_block_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kHalves, any_shape(2), Access::kReadOrOut);
  BlockProblem block{};
  MoeProblem& routed = block.routed = read_layer(args.experts, "experts", read, x, args.top_k);
  const Shape tokens = shape("[T, H]", {x.rows, routed.hidden()});
  routed.out = read_out(args.out, read, x, tokens);
  const Tensor add = read.optional(args.add, "add", only(x.dtype), tokens, Access::kReadOrOut);
  require_aligned_rows(add);
  routed.add = add;
  routed.options = read_options(args.options);

  require(args.router != nullptr || args.logits != nullptr, "router and logits are NULL; one is required");
  const Tensor router = read.optional(args.router, "router", kFloats, shape("[E, H]", {kAny, x.cols}));
  View logits{.rows = x.rows, .cols = router.rows};
  if (args.logits != nullptr) {
    const int64_t experts = args.router != nullptr ? router.rows : kAny;
    logits = read.tensor(args.logits, "logits", kFloats, shape("[T, E]", {x.rows, experts}));
  } else {
    require_aligned_rows(router);
    block.router.weight = router;
  }
  const char* source = args.logits != nullptr ? "logits" : "router";
  RouteProblem& route = block.route = read_routing(args, read, logits, source, args.top_k);
  require(x.rows * (args.top_k + 1) <= INT32_MAX, "x has ", x.rows,
          " tokens; T x (top_k + 1) must be below 2^31");
  const Shape each_expert = shape("[E]", {logits.cols}), choices = shape("[T, top_k]", {x.rows, args.top_k});
  route.logit_bias = read.optional(args.logit_bias, "logit_bias", kFloats, each_expert);
  route.weights = read.optional(args.weights, "weights", only(NG_FLOAT32), choices, Access::kWrite);
  route.ids = read.optional(args.ids, "ids", only(NG_INT32), choices, Access::kWrite);
  route.layers.expert_map = read.optional(args.expert_map, "expert_map", kIndices, each_expert);
  route.layers.padding = read.optional(args.padding, "padding", only(NG_INT8), shape("[T]", {x.rows}));
  route.layers.experts = routed.experts();
  require(args.expert_map != nullptr || routed.experts() == logits.cols, source, " has ", logits.cols,
          " experts and experts has ", routed.experts(), "; without an expert_map they must be as many");
  routed.router_experts = logits.cols;

  require(args.shared != nullptr || args.shared_gate == nullptr,
          "shared_gate is set; it needs a shared expert");
  if (args.shared != nullptr) block.shared = read_shared(args, read, x);
  const Tensor gate = read.optional(args.shared_gate, "shared_gate", kFloats, shape("[H]", {x.cols}));
  require_aligned_rows(gate);
  block.router.gate = gate;
  block.router.x = x;
  return block;
}

}  // namespace
}  // namespace ng::api

ng_status ng_route(const ng_route_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_route, args, context);
}

ng_status ng_moe_block_workspace(const ng_moe_block_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_block, args, device, bytes);
}

ng_status ng_moe_block_plans(const ng_moe_block_args* args, int32_t device, const char** text) {
  return ng::api::query_plans(ng::api::read_block, args, device, text);
}

ng_status ng_moe_block(const ng_moe_block_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_block, args, context);
}
