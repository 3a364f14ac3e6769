// ng_quantize and its query.
#include <array>

#include "api/boundary.hpp"
#include "api/footprint.hpp"
#include "api/tensor.hpp"

namespace ng::api {
namespace {

struct QuantizeTensors {
  Tensor x, out, counts;
};

QuantizeTensors read_tensors(const ng_quantize_args& args) {
  QuantizeTensors tensors;
  tensors.x = read_tensor(args.x, "x", kFloatFormats, 2, 3);
  const Tensor& x = tensors.x;
  tensors.out = read_tensor(args.out, "out", only(NG_E4M3), x.rank);
  if (x.rank == 2) {
    require_shape(tensors.out, {x.rows, x.cols}, "x's shape");
  } else {
    require_shape(tensors.out, {x.groups, x.rows, x.cols}, "x's shape");
  }
  require_contiguous_rows(x);
  require_contiguous_rows(tensors.out);
  if (args.counts != nullptr) {
    tensors.counts = read_tensor(args.counts, "counts", kIndexFormats, 1);
    require_shape(tensors.counts, {x.groups}, "[G]");
  }
  return tensors;
}

QuantizeProblem make_problem(const ng_quantize_args& args, const QuantizeTensors& tensors) {
  require(args.amax_limit >= 0.0F, "amax_limit is ", args.amax_limit, "; it must be positive, or 0 for none");
  if (args.static_scale != 0) {
    require(args.pow2 == 0,
            "pow2 is set with a static scale; it applies only to scales that the call computes");
    require(args.amax_limit == 0.0F, "amax_limit is ", args.amax_limit,
            " with a static scale; it applies only to scales that the call computes");
  }
  return {.x = tensors.x,
          .out = tensors.out,
          .counts = tensors.counts,
          .static_scale = args.static_scale != 0,
          .pow2 = args.pow2 != 0,
          .amax_limit = args.amax_limit};
}

void check_memory(const QuantizeTensors& tensors, bool static_scale, const Context& context) {
  for (const Tensor* tensor : {&tensors.x, &tensors.out, &tensors.counts}) require_data(*tensor);
  const std::array inputs{Footprint::of_data(tensors.x), Footprint::of_data(tensors.counts)};
  const auto out = Footprint::of_data(tensors.out);
  const auto scales = Footprint::of_scales(tensors.out);
  const auto workspace = Footprint::of_workspace(context);
  out.require_distinct_elements();
  out.require_apart_from(inputs);
  out.require_apart_from(scales);
  out.require_apart_from(workspace);
  workspace.require_apart_from(inputs);
  workspace.require_apart_from(scales);
  if (!static_scale) {
    scales.require_distinct_elements();
    scales.require_apart_from(inputs);
  }
}

}  // namespace
}  // namespace ng::api

ng_status ng_quantize_workspace(const ng_quantize_args* args, int32_t device, size_t* bytes) {
  using namespace ng::api;
  return guarded([&] {
    const ng_quantize_args& given = read_sized(args, "args");
    const ng::QuantizeProblem problem = make_problem(given, read_tensors(given));
    result_slot(bytes, "bytes") = backend_for(device).quantize_workspace(problem);
  });
}

ng_status ng_quantize(const ng_quantize_args* args, const ng_context* context) {
  using namespace ng::api;
  return guarded([&] {
    const ng_quantize_args& given = read_sized(args, "args");
    const ng::Context where = read_context(context);
    const QuantizeTensors tensors = read_tensors(given);
    const ng::QuantizeProblem problem = make_problem(given, tensors);
    if (!tensors.x.empty()) check_memory(tensors, problem.static_scale, where);
    backend_for(where.device).quantize(problem, where);
  });
}
