// ng_masked_moe and its queries.
#include <array>

#include "api/boundary.hpp"
#include "api/layer.hpp"

namespace ng::api {
namespace {

struct MaskedMoeCall {
  Layer layer;
  Tensor counts;
  MaskedMoeProblem problem;

  explicit MaskedMoeCall(const ng_masked_moe_args& args)
      : layer(args, 3), counts(read_counts(args.counts, layer.down, "[E]")) {
    for (const Tensor* tensor : {&layer.x, &layer.out}) {
      require_shape(*tensor, {layer.down.groups, layer.x.rows, layer.down.rows}, "[E, C, H]");
    }
    require_countable_rows(layer.x);
    layer.check_alignment();
    problem = {layer.experts, layer.x, counts, layer.out, read_options(args.options)};
  }

  void check_memory(const Context& context) const {
    if (!layer.x.empty()) layer.check_memory(std::array{counts}, Tensor(), context);
  }
};

}  // namespace
}  // namespace ng::api

ng_status ng_masked_moe_workspace(const ng_masked_moe_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::MaskedMoeCall>(args, device, bytes,
                                                          &ng::Backend::masked_moe_workspace);
}

ng_status ng_masked_moe_plans(const ng_masked_moe_args* args, int32_t device, const char** text) {
  return ng::api::query_plans<ng::api::MaskedMoeCall>(args, device, text, &ng::Backend::masked_moe_plans);
}

ng_status ng_masked_moe(const ng_masked_moe_args* args, const ng_context* context) {
  return ng::api::run<ng::api::MaskedMoeCall>(args, context, &ng::Backend::masked_moe);
}
