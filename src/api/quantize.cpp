// ng_quantize, ng_act_and_mul and their queries. Each live row of a source makes one row of the output.
#include "api/boundary.hpp"

namespace ng::api {
namespace {

Tensor read_counts(const ng_tensor* given, Reader& read, const Tensor& source, const Tensor& out) {
  require_contiguous_rows(source);
  require_contiguous_rows(out);
  read.touches_nothing = out.empty();
  return read.optional(given, "counts", kIndices, shape("[G]", {source.groups}));
}

float read_amax_bound(float bound, const char* name, bool static_scale) {
  require(read_limit(bound, name) == 0.0F || !static_scale, name, " is ", bound,
          " with a static scale; it applies only to scales that the call computes");
  return bound;
}

QuantizeProblem read_quantize(const ng_quantize_args& args, Reader& read) {
  const bool static_scale = args.static_scale != 0;
  require(args.pow2 == 0 || !static_scale,
          "pow2 is set with a static scale; it applies only to scales that the call computes");
  const Tensor x = read.tensor(args.x, "x", kFloats, kMatrices);
  const Tensor out =
      read.tensor(args.out, "out", {SetOf<ng_format>(), kQuantizerFormats}, rows_of("x's shape", x, x.cols),
                  static_scale ? Access::kWriteData : Access::kWrite);
  require(out.scales.dtype != NG_E8M0 || (!static_scale && args.pow2 == 0),
          static_scale ? "static_scale" : "pow2",
          " is set and out is MXFP4; its scales are always computed, and always powers of two");
  return {.x = x,
          .out = out,
          .counts = read_counts(args.counts, read, x, out),
          .static_scale = static_scale,
          .pow2 = args.pow2 != 0,
          .amax_limit = read_amax_bound(args.amax_limit, "amax_limit", static_scale),
          .amax_floor = read_amax_bound(args.amax_floor, "amax_floor", static_scale)};
}

ActivationProblem read_act_and_mul(const ng_act_and_mul_args& args, Reader& read) {
  const Tensor gate_up = read.tensor(args.gate_up, "gate_up", kFloats, kMatrices);
  require(gate_up.cols % 2 == 0, "gate_up has ", gate_up.cols, " columns; it must have an even number, 2I");
  const Kind same_or_fp8{SetOf<ng_format>(gate_up.dtype), std::span(kQuantizerFormats).first(1)};
  const Shape halved = rows_of(gate_up.rank == 2 ? "[R, I]" : "[G, R, I]", gate_up, gate_up.cols / 2);
  const Tensor out = read.tensor(args.out, "out", same_or_fp8, halved, Access::kWrite);
  require(args.pow2 == 0 || out.has_scales(), "pow2 is set and out has dtype ", info_of(out.dtype).name,
          "; it applies only to the scales of an e4m3 result");
  return {.gate_up = gate_up,
          .out = out,
          .counts = read_counts(args.counts, read, gate_up, out),
          .activation =
              read_activation(args.activation, args.limit, args.limit_after != 0, args.alpha, args.beta),
          .pow2 = args.pow2 != 0};
}

}  // namespace
}  // namespace ng::api

ng_status ng_quantize_workspace(const ng_quantize_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_quantize, args, device, bytes);
}

ng_status ng_quantize(const ng_quantize_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_quantize, args, context);
}

ng_status ng_act_and_mul_workspace(const ng_act_and_mul_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_act_and_mul, args, device, bytes);
}

ng_status ng_act_and_mul(const ng_act_and_mul_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_act_and_mul, args, context);
}
