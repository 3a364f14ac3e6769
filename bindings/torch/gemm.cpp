// The GEMMs: of quantised activations, dense or in groups, and the linear layer, which quantises its own.
#include <torch/csrc/stable/ops.h>

#include <functional>
#include <numeric>

#include "planned.hpp"

namespace ng::binding {
namespace {

// Operands of a wrong rank pass, to be refused by the C ABI.
ng_tensor result_layout(ng_tensor a, const ng_tensor& b, int32_t dtype) {
  if (a.rank >= 1 && b.rank >= 2) a.shape[a.rank - 1] = b.shape[b.rank - 2];
  return result_like(a, dtype);
}

const std::string kAfterASchema =
    "Tensor b, Tensor b_scale, int b_layout, int out_dtype, Tensor? bias=None, Tensor? counts=None, "
    "Tensor? offsets=None, Tensor? band_groups=None, " +
    kOptionsSchema;
const Schema kGemmSchema("gemm", "Tensor a, Tensor a_scale, int a_layout, " + kAfterASchema);

void fill_after_a(ng_gemm_args& args, PlannedCall& call) {
  args.b = call.weights = call.take_quantized("b", "b.scale", call.take<Tensor>());
  const ng_tensor layout = result_layout(*args.a, *args.b, call.take_int("out_dtype"));
  args.bias = call.take_optional("bias");
  args.counts = call.take_optional("counts");
  args.offsets = call.take_optional("offsets");
  args.band_groups = call.take_optional("band_groups");
  args.options = call.take_options();
  const bool grouped = args.counts != nullptr || args.offsets != nullptr || args.band_groups != nullptr;
  args.out = call.add_output("out", call.out, layout, {Access::kWrite, Rows::kContiguous, grouped});
}

void fill_gemm(ng_gemm_args& args, PlannedCall& call) {
  args.a = call.take_quantized("a", "a.scale", call.leader, {.rows = Rows::kAligned});
  fill_after_a(args, call);
}

const Schema kWeightOnlyGemmSchema("weight_only_gemm", "Tensor a, Tensor? b_extra, " + kAfterASchema);

void fill_weight_only_gemm(ng_gemm_args& args, PlannedCall& call) {
  args.a = call.add("a", call.leader, {.rows = Rows::kAligned});
  if (args.a->format != NG_BFLOAT16 && args.a->format != NG_FLOAT16)
    refuse("a has dtype ", dtype_name(call.leader), "; it must be bfloat16 or float16, or else a QTensor");
  auto extra = call.take<OptionalTensor>();
  fill_after_a(args, call);
  call.add_extra(call.weights, std::move(extra));
  args.weight_only = 1;
}

// [..., K] as [M, K]. This copies only where the leading axes have no common stride.
Tensor as_matrix(const Tensor& x) {
  if (x.dim() == 2) return x;
  require_memory("x", x);
  const auto sizes = x.sizes();
  if (sizes.empty()) refuse("x has shape []; it must be [..., K]");
  const std::array shape{std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies()),
                         sizes.back()};
  return x.is_contiguous() ? reinterpret(x, shape) : torch::stable::reshape(x, {shape.data(), shape.size()});
}

const Schema kLinearSchema(
    "linear",
    "Tensor x, Tensor w, Tensor w_scale, int w_layout, Tensor? bias=None, Tensor? input_scale=None, " +
        kOptionsSchema);

void fill_linear(ng_gemm_args& args, PlannedCall& call) {
  const ng_tensor& x = *(args.a = call.add("x", as_matrix(call.leader), {.rows = Rows::kAligned}));
  const ng_tensor& w = *(args.b = call.weights = call.take_quantized("w", "w.scale", call.take<Tensor>()));
  if (x.format != NG_BFLOAT16 && x.format != NG_FLOAT16) {
    refuse("x has dtype ", dtype_name(call.leader), "; it must be bfloat16 or float16");
  }
  if (w.rank != 2) refuse("w has ", w.rank, " axes; it must be [N, K]");
  if (x.shape[1] != w.shape[1]) {
    refuse("x has a last axis of ", x.shape[1], "; it must be the K of w, which is ", w.shape[1]);
  }
  args.bias = call.take_optional("bias");
  args.a_scale = call.add_scalar("input_scale", call.take<OptionalTensor>());
  args.options = call.take_options();
  args.out =
      call.add_output("out", call.out, result_layout(x, w, x.format), {Access::kWrite, Rows::kContiguous});
  call.note = " (in linear, a is x and b is w)";
}

// Its add and out are matrices.
const Schema kLinearExtrasSchema("linear_extras",
                                 kLinearSchema.arguments +
                                     ", Tensor? w_extra=None, bool weight_only=False, Tensor? add=None");

void fill_linear_extras(ng_gemm_args& args, PlannedCall& call) {
  fill_linear(args, call);
  call.add_extra(call.weights, call.take<OptionalTensor>());
  args.weight_only = call.take<bool>() ? 1 : 0;
  args.add = call.take_optional("add", {Access::kReadOrOut});
}

template <const Schema& schema, auto fill>
using GemmOps = PlannedOps<schema, fill, ng_gemm, ng_gemm_workspace, ng_gemm_plans>;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  kGemmSchema.define(ops);
  kWeightOnlyGemmSchema.define(ops);
  kLinearSchema.define(ops);
  kLinearExtrasSchema.define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  GemmOps<kGemmSchema, fill_gemm>::implement(ops);
  GemmOps<kWeightOnlyGemmSchema, fill_weight_only_gemm>::implement(ops);
  GemmOps<kLinearSchema, fill_linear>::implement(ops);
  GemmOps<kLinearExtrasSchema, fill_linear_extras>::implement(ops);
}

}  // namespace ng::binding
