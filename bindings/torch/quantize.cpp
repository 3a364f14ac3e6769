// The calls that make quantised tensors: the quantisers, the activation, and the packing of int4.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {
namespace {

using DataAndScale = std::tuple<Tensor, Tensor>;

// A call that reads the live rows of one tensor and writes those of a new one.
class RowsCall {
 public:
  RowsCall(const char* name, const Tensor& input, const OptionalTensor& counts)
      : operands_(name, input),
        given_(input),
        input_(operands_.view(name, input)),
        counts_(operands_.view("counts", counts)) {}

  [[nodiscard]] const ng_tensor& input() const { return input_; }

  Tensor allocate_data(const ng_tensor& shape, int32_t format) {
    out_ = result_like(shape, format);
    return materialize(out_, operands_.device());
  }

  void use_scale(const Tensor& scale, Block block) { operands_.add_scale(out_, "scale", scale, block); }

  Tensor allocate_scale(Block block) {
    Tensor scale = allocate(scale_layout(out_, block), operands_.device());
    // An empty axis still has its one whole-axis scale, which the C ABI does not write.
    if (given_.numel() == 0) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(scale.get()));
    use_scale(scale, block);
    return scale;
  }

  void run(ng_quantize_args args) {
    args.x = &input_;
    run(args, ng_quantize_workspace, ng_quantize);
  }

  void run(ng_act_and_mul_args args) {
    args.gate_up = &input_;
    run(args, ng_act_and_mul_workspace, ng_act_and_mul);
  }

 private:
  template <class Args>
  void run(Args& args, auto query_workspace, auto launch) {
    const int32_t device = operands_.device();
    args.size = sizeof args;
    args.out = &out_;
    args.counts = if_present(counts_);
    OptionalTensor stand_in;
    if (!has_contiguous_rows(input_)) {
      input_ = contiguous_like(input_);
      copy(given_, stand_in.emplace(materialize(input_, device)));
    }
    size_t workspace_bytes = 0;
    check(query_workspace(&args, device, &workspace_bytes));
    check(launch(&args, Context(device, workspace_bytes).get()));
  }

  Operands operands_;
  const Tensor& given_;
  ng_tensor input_, counts_, out_{};
};

ng_quantize_args quantizer(bool static_scale, double amax_limit, bool pow2) {
  ng_quantize_args args{};
  args.static_scale = static_scale ? 1 : 0;
  args.pow2 = pow2 ? 1 : 0;
  args.amax_limit = static_cast<float>(amax_limit);
  return args;
}

DataAndScale quantize(const Tensor& x, int64_t block_rows, int64_t block_cols, const OptionalTensor& counts,
                      double amax_limit, bool pow2) {
  RowsCall call("x", x, counts);
  DataAndScale result{call.allocate_data(call.input(), NG_E4M3),
                      call.allocate_scale({block_rows, block_cols})};
  call.run(quantizer(/*static_scale=*/false, amax_limit, pow2));
  return result;
}

Tensor quantize_static(const Tensor& x, const Tensor& scale, int64_t block_rows, int64_t block_cols,
                       const OptionalTensor& counts, double amax_limit, bool pow2) {
  RowsCall call("x", x, counts);
  Tensor data = call.allocate_data(call.input(), NG_E4M3);
  call.use_scale(scale, {block_rows, block_cols});
  call.run(quantizer(/*static_scale=*/true, amax_limit, pow2));
  return data;
}

DataAndScale quantize_int4(const Tensor& w, int64_t group) {
  RowsCall call("w", w, std::nullopt);
  DataAndScale result{call.allocate_data(call.input(), NG_INT4), call.allocate_scale({1, group})};
  call.run(ng_quantize_args{});
  return result;
}

// The kernels read nibbles in a checkpoint's order, so packing only has to put them in their place.
void pack_int4_out(const Tensor& out, const Tensor& nibbles, const Tensor& scale) {
  const Operands operands("nibbles", nibbles);
  const ng_tensor target = operands.nibbles("out", out);
  const ng_tensor source = operands.nibbles("nibbles", nibbles);
  require_distinct_elements(target);
  require_apart(target, "nibbles", source, /*may_be_same=*/true);
  require_apart(target, "scale", operands.view("scale", scale), /*may_be_same=*/false);
  if (!same_view(target, source)) copy(nibbles, out);
}

ng_tensor halved(ng_tensor gate_up) {
  if (gate_up.rank > 0) gate_up.shape[gate_up.rank - 1] /= 2;
  return gate_up;
}

ng_act_and_mul_args gate(int64_t activation, double limit, bool pow2) {
  ng_act_and_mul_args args{};
  args.activation = to_int32("activation", activation);
  args.limit = static_cast<float>(limit);
  args.pow2 = pow2 ? 1 : 0;
  return args;
}

Tensor act_and_mul(const Tensor& gate_up, int64_t activation, double limit, const OptionalTensor& counts) {
  RowsCall call("gate_up", gate_up, counts);
  Tensor result = call.allocate_data(halved(call.input()), call.input().format);
  call.run(gate(activation, limit, /*pow2=*/false));
  return result;
}

DataAndScale act_and_quantize(const Tensor& gate_up, int64_t block_rows, int64_t block_cols,
                              int64_t activation, double limit, const OptionalTensor& counts, bool pow2) {
  RowsCall call("gate_up", gate_up, counts);
  DataAndScale result{call.allocate_data(halved(call.input()), NG_E4M3),
                      call.allocate_scale({block_rows, block_cols})};
  call.run(gate(activation, limit, pow2));
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  ops.def(
      "quantize(Tensor x, int block_rows, int block_cols, Tensor? counts, float amax_limit, bool pow2) "
      "-> (Tensor, Tensor)");
  ops.def(
      "quantize_static(Tensor x, Tensor scale, int block_rows, int block_cols, Tensor? counts, "
      "float amax_limit, bool pow2) -> Tensor");
  ops.def("quantize_int4(Tensor w, int group) -> (Tensor, Tensor)");
  ops.def("pack_int4_out(Tensor(a!) out, Tensor nibbles, Tensor scale) -> ()");
  ops.def("act_and_mul(Tensor gate_up, int activation, float limit, Tensor? counts) -> Tensor");
  ops.def(
      "act_and_quantize(Tensor gate_up, int block_rows, int block_cols, int activation, float limit, "
      "Tensor? counts, bool pow2) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("quantize", TORCH_BOX(&quantize));
  ops.impl("quantize_static", TORCH_BOX(&quantize_static));
  ops.impl("quantize_int4", TORCH_BOX(&quantize_int4));
  ops.impl("pack_int4_out", TORCH_BOX(&pack_int4_out));
  ops.impl("act_and_mul", TORCH_BOX(&act_and_mul));
  ops.impl("act_and_quantize", TORCH_BOX(&act_and_quantize));
}

}  // namespace ng::binding
