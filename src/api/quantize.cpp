// ng_quantize and its query.
#include "api/boundary.hpp"
#include "api/conversion.hpp"

namespace ng::api {
namespace {

void require_unset(const char* name, float bound) {
  require(bound == 0.0F, name, " is ", bound,
          " with a static scale; it applies only to scales that the call computes");
}

struct QuantizeCall {
  Conversion tensors;
  QuantizeProblem problem;

  explicit QuantizeCall(const ng_quantize_args& args)
      : tensors(read_tensor(args.x, "x", kFloatFormats, 2, 3), args.out, kScaledFormats, args.counts),
        problem{.x = tensors.source,
                .out = tensors.out,
                .counts = tensors.counts,
                .static_scale = args.static_scale != 0,
                .pow2 = args.pow2 != 0,
                .amax_limit = read_limit(args.amax_limit, "amax_limit"),
                .amax_floor = read_limit(args.amax_floor, "amax_floor")} {
    require_rows_of(tensors.out, tensors.source, tensors.source.cols, "x's shape");
    if (problem.static_scale) {
      require(!problem.pow2,
              "pow2 is set with a static scale; it applies only to scales that the call computes");
      require_unset("amax_limit", args.amax_limit);
      require_unset("amax_floor", args.amax_floor);
    }
  }

  void check_memory(const Context& context) const { tensors.check_memory(!problem.static_scale, context); }
};

}  // namespace
}  // namespace ng::api

ng_status ng_quantize_workspace(const ng_quantize_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::QuantizeCall>(args, device, bytes,
                                                         &ng::Backend::quantize_workspace);
}

ng_status ng_quantize(const ng_quantize_args* args, const ng_context* context) {
  return ng::api::run<ng::api::QuantizeCall>(args, context, &ng::Backend::quantize);
}
