// ng_act_and_mul and its query.
#include "api/boundary.hpp"
#include "api/conversion.hpp"

namespace ng::api {
namespace {

Conversion read_tensors(const ng_act_and_mul_args& args) {
  const Tensor gate_up = read_tensor(args.gate_up, "gate_up", kFloatFormats, 2, 3);
  require(gate_up.cols % 2 == 0, "gate_up has ", gate_up.cols, " columns; it must have an even number, 2I");
  const Conversion tensors(gate_up, args.out, only(gate_up.format) | only(NG_E4M3), args.counts);
  require_rows_of(tensors.out, gate_up, gate_up.cols / 2, gate_up.rank == 2 ? "[R, I]" : "[G, R, I]");
  return tensors;
}

struct ActivationCall {
  Conversion tensors;
  ActivationProblem problem;

  explicit ActivationCall(const ng_act_and_mul_args& args)
      : tensors(read_tensors(args)),
        problem{.gate_up = tensors.source,
                .out = tensors.out,
                .counts = tensors.counts,
                .activation = read_activation(args.activation),
                .limit = read_limit(args.limit, "limit"),
                .pow2 = args.pow2 != 0} {
    require(!problem.pow2 || tensors.out.has_scales(), "pow2 is set and out has format ",
            name_of(tensors.out.format), "; it applies only to the scales of an e4m3 result");
  }

  void check_memory(const Context& context) const { tensors.check_memory(true, context); }
};

}  // namespace
}  // namespace ng::api

ng_status ng_act_and_mul_workspace(const ng_act_and_mul_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::ActivationCall>(args, device, bytes,
                                                           &ng::Backend::act_and_mul_workspace);
}

ng_status ng_act_and_mul(const ng_act_and_mul_args* args, const ng_context* context) {
  return ng::api::run<ng::api::ActivationCall>(args, context, &ng::Backend::act_and_mul);
}
