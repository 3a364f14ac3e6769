// ng_route.
#include "api/boundary.hpp"

namespace ng::api {
namespace {

RouteProblem read_route(const ng_route_args& args, Reader& read) {
  const Tensor logits = read.tensor(args.logits, "logits", kFloats, any_shape(2));
  const Tensor weights = read.tensor(args.weights, "weights", only(NG_FLOAT32), any_shape(2), Access::kWrite);
  const Tensor ids = read.tensor(args.ids, "ids", only(NG_INT32), any_shape(2), Access::kWrite);
  const int64_t tokens = logits.rows;
  const int64_t experts = logits.cols;
  const int64_t top_k = ids.cols;
  require(experts >= 1 && experts <= kMaxExperts, "logits has ", experts, " experts; it must have 1 to ",
          kMaxExperts);
  require(top_k >= 1 && top_k <= kMaxTopK, "top_k is ", top_k, "; it must be 1 to ", kMaxTopK);
  require(top_k <= experts, "top_k is ", top_k, "; it must not exceed the ", experts, " experts of logits");
  require(tokens * top_k <= INT32_MAX, "logits has ", tokens, " tokens and top_k is ", top_k,
          "; T x top_k must be below 2^31");
  for (const Tensor* output : {&ids, &weights}) require_shape(*output, shape("[T, top_k]", {tokens, top_k}));

  require(args.scoring == NG_SOFTMAX || args.scoring == NG_SIGMOID, "scoring is ", args.scoring,
          "; it must be NG_SOFTMAX (0) or NG_SIGMOID (1)");
  const int groups = args.groups == 0 ? 1 : args.groups;
  const int top_groups = args.top_groups == 0 ? 1 : args.top_groups;
  require(groups >= 1 && experts % groups == 0, "groups is ", groups, "; it must be positive and divide the ",
          experts, " experts");
  require(top_groups >= 1 && top_groups <= groups, "top_groups is ", top_groups,
          "; it must be 1 to groups = ", groups);
  const int64_t candidates = experts / groups * top_groups;
  require(top_k <= candidates, "top_k is ", top_k, "; it must not exceed the ", candidates,
          " experts in top_groups = ", top_groups, " groups");
  read.touches_nothing = logits.empty();
  read.ignores_workspace = true;
  return {.logits = logits,
          .bias = read.optional(args.bias, "bias", kFloats, shape("[E]", {experts})),
          .weights = weights,
          .ids = ids,
          .scoring = static_cast<ng_scoring>(args.scoring),
          .renormalize = args.renormalize != 0,
          .groups = groups,
          .top_groups = top_groups,
          .scale = args.scale == nullptr ? 1.0F : *args.scale};
}

}  // namespace
}  // namespace ng::api

ng_status ng_route(const ng_route_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_route, args, context);
}
