// ng_route.
#include <array>
#include <limits>

#include "api/boundary.hpp"
#include "api/footprint.hpp"
#include "api/tensor.hpp"

namespace ng::api {
namespace {

struct RouteCall {
  Tensor logits, weights, ids, bias;
  RouteProblem problem;

  explicit RouteCall(const ng_route_args& args)
      : logits(read_tensor(args.logits, "logits", kFloatFormats, 2)),
        weights(read_tensor(args.weights, "weights", only(NG_FLOAT32), 2)),
        ids(read_tensor(args.ids, "ids", only(NG_INT32), 2)) {
    check_shapes();
    if (args.bias != nullptr) {
      bias = read_tensor(args.bias, "bias", kFloatFormats, 1);
      require_shape(bias, {logits.cols}, "[E]");
    }
    problem = make_problem(args);
  }

  void check_shapes() const {
    const int64_t tokens = logits.rows;
    const int64_t experts = logits.cols;
    const int64_t top_k = ids.cols;
    require(experts >= 1 && experts <= kMaxExperts, "logits has ", experts, " experts; it must have 1 to ",
            kMaxExperts);
    require(top_k >= 1 && top_k <= kMaxTopK, "top_k is ", top_k, "; it must be 1 to ", kMaxTopK);
    require(top_k <= experts, "top_k is ", top_k, "; it must not exceed the ", experts, " experts of logits");
    require(tokens * top_k <= std::numeric_limits<int32_t>::max(), "logits has ", tokens,
            " tokens and top_k is ", top_k, "; T x top_k must be below 2^31");
    require_shape(ids, {tokens, top_k}, "[T, top_k]");
    require_shape(weights, {tokens, top_k}, "[T, top_k]");
  }

  [[nodiscard]] RouteProblem make_problem(const ng_route_args& args) const {
    require(args.scoring == NG_SOFTMAX || args.scoring == NG_SIGMOID, "scoring is ", args.scoring,
            "; it must be NG_SOFTMAX (0) or NG_SIGMOID (1)");
    const int64_t experts = logits.cols;
    const int groups = args.groups == 0 ? 1 : args.groups;
    const int top_groups = args.top_groups == 0 ? 1 : args.top_groups;
    require(groups >= 1 && experts % groups == 0, "groups is ", groups,
            "; it must be positive and divide the ", experts, " experts");
    require(top_groups >= 1 && top_groups <= groups, "top_groups is ", top_groups,
            "; it must be 1 to groups = ", groups);
    const int64_t candidates = experts / groups * top_groups;
    require(ids.cols <= candidates, "top_k is ", ids.cols, "; it must not exceed the ", candidates,
            " experts in top_groups = ", top_groups, " groups");
    return {.logits = logits,
            .bias = bias,
            .weights = weights,
            .ids = ids,
            .scoring = static_cast<ng_scoring>(args.scoring),
            .renormalize = args.renormalize != 0,
            .groups = groups,
            .top_groups = top_groups,
            .scale = args.scale == nullptr ? 1.0F : *args.scale};
  }

  void check_memory(const Context& /*context*/) const {
    if (logits.empty()) return;
    for (const Tensor* tensor : {&logits, &bias, &weights, &ids}) require_data(*tensor);
    const std::array inputs{Footprint::of_data(logits), Footprint::of_data(bias)};
    const std::array outputs{Footprint::of_data(weights), Footprint::of_data(ids)};
    for (const Footprint& output : outputs) {
      output.require_distinct_elements();
      output.require_apart_from(inputs);
    }
    outputs[0].require_apart_from(outputs[1]);
  }
};

}  // namespace
}  // namespace ng::api

ng_status ng_route(const ng_route_args* args, const ng_context* context) {
  return ng::api::run<ng::api::RouteCall>(args, context, &ng::Backend::route);
}
