// ng_moe and its queries.
#include <array>
#include <limits>

#include "api/boundary.hpp"
#include "api/layer.hpp"

namespace ng::api {
namespace {

struct MoeCall {
  Layer layer;
  Tensor weights, ids, expert_map, add;
  MoeProblem problem;

  explicit MoeCall(const ng_moe_args& args)
      : layer(args, 2),
        weights(read_tensor(args.weights, "weights", kFloatFormats, 2)),
        ids(read_tensor(args.ids, "ids", kIndexFormats, 2)) {
    check_shapes();
    if (args.expert_map != nullptr) {
      expert_map = read_tensor(args.expert_map, "expert_map", kIndexFormats, 1);
      require(expert_map.present(), "expert_map has length 0; it must have an entry for each global expert");
    }
    if (args.add != nullptr) {
      add = read_tensor(args.add, "add", only(layer.out.format), 2);
      require_shape(add, {layer.out.rows, layer.out.cols}, "[T, H]");
      require_aligned_rows(add);
    }
    layer.check_alignment();
    const float routed_scale = args.routed_scale == nullptr ? 1.0F : *args.routed_scale;
    problem = {layer.experts, layer.x,      weights,
               ids,           expert_map,   add,
               layer.out,     routed_scale, read_options(args.options)};
  }

  void check_shapes() const {
    const int64_t hidden = layer.down.rows;
    const int64_t tokens = layer.x.rows;
    const int64_t top_k = ids.cols;
    require_shape(layer.x, {tokens, hidden}, "[T, H]");
    require(top_k >= 1 && top_k <= kMaxTopK, "ids has top_k = ", top_k, " columns; top_k must be 1 to ",
            kMaxTopK);
    require(tokens * top_k <= std::numeric_limits<int32_t>::max(), "x has ", tokens, " tokens and top_k is ",
            top_k, "; T x top_k must be below 2^31");
    require_shape(ids, {tokens, top_k}, "[T, top_k]");
    require_shape(weights, {tokens, top_k}, "[T, top_k]");
    require_shape(layer.out, {tokens, hidden}, "[T, H]");
  }

  void check_memory(const Context& context) const {
    if (!layer.x.empty()) layer.check_memory(std::array{weights, ids, expert_map}, add, context);
  }
};

}  // namespace
}  // namespace ng::api

ng_status ng_moe_workspace(const ng_moe_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::MoeCall>(args, device, bytes, &ng::Backend::moe_workspace);
}

ng_status ng_moe_plans(const ng_moe_args* args, int32_t device, const char** text) {
  return ng::api::query_plans<ng::api::MoeCall>(args, device, text, &ng::Backend::moe_plans);
}

ng_status ng_moe(const ng_moe_args* args, const ng_context* context) {
  return ng::api::run<ng::api::MoeCall>(args, context, &ng::Backend::moe);
}
