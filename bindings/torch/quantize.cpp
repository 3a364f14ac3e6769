// The calls that make quantised tensors: the quantisers, the activation, and the packing of int4.
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>
#include <utility>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {
namespace {

using DataAndScale = std::tuple<Tensor, Tensor>;

// A call that turns each live row of its input into a row of its output.
class Conversion {
 public:
  Conversion(const char* name, const Tensor& input, const OptionalTensor& counts, OptionalTensor out)
      : name_(name),
        operands_(name, input),
        given_input_(input),
        given_out_(std::move(out)),
        input_(operands_.view(name, input)),
        counts_(operands_.view("counts", counts)) {}

  // The result has the input's shape, but for `inputs_per_column`, and by default its format.
  void choose_result(std::optional<int32_t> format, int64_t inputs_per_column) {
    ng_tensor shape = input_;
    if (shape.rank > 0) shape.shape[shape.rank - 1] /= inputs_per_column;
    out_ =
        given_out_ ? operands_.view("out", *given_out_) : result_like(shape, format.value_or(input_.format));
  }

  void read_scale(const Tensor& scale, Block block) { operands_.add_scale(out_, "scale", scale, block); }

  // Allocates the scales unless they are given, and returns them.
  Tensor write_scale(const OptionalTensor& given, Block block) {
    Tensor scale = given ? *given : allocate(scale_layout(out_, block), operands_.device());
    operands_.add_scale(out_, "out.scale", scale, block);
    // An empty axis still has its one whole-axis scale, which the C ABI does not write.
    if (!given && span_bytes(input_) == 0) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(scale.get()));
    if (given && !has_contiguous_rows(input_))
      Output{"out.scale", scales_of(out_)}.require_apart(name_, input_);
    return scale;
  }

  Tensor run(ng_quantize_args args) {
    args.x = &input_;
    return run(args, ng_quantize_workspace, ng_quantize);
  }

  Tensor run(ng_act_and_mul_args args) {
    args.gate_up = &input_;
    return run(args, ng_act_and_mul_workspace, ng_act_and_mul);
  }

 private:
  template <class Args>
  Tensor run(Args& args, auto query_workspace, auto launch) {
    args.size = sizeof args;
    args.out = &out_;
    args.counts = if_present(counts_);

    Staging staging;
    staging.output(given_out_, out_, Staging::Rows::kContiguous,
                   args.counts != nullptr ? Staging::Written::kSomeRows : Staging::Written::kWhole);
    staging.input(name_, given_input_, input_, Staging::Rows::kContiguous, /*may_be_out=*/false);
    staging.keep_apart("counts", counts_);
    if (out_.scale != nullptr) staging.keep_apart("its scales", scales_of(out_));

    size_t workspace_bytes = 0;
    check(query_workspace(&args, operands_.device(), &workspace_bytes));
    const Context context(operands_.device(), workspace_bytes);
    staging.start(operands_.device());
    check(launch(&args, context.get()));
    return staging.finish();
  }

  const char* name_;
  Operands operands_;
  const Tensor& given_input_;
  OptionalTensor given_out_;
  ng_tensor input_, counts_, out_{};
};

ng_quantize_args quantizer(bool static_scale, double amax_limit, bool pow2) {
  ng_quantize_args args{};
  args.static_scale = static_scale ? 1 : 0;
  args.pow2 = pow2 ? 1 : 0;
  args.amax_limit = static_cast<float>(amax_limit);
  return args;
}

ng_act_and_mul_args gate(int64_t activation, double limit, bool pow2) {
  ng_act_and_mul_args args{};
  args.activation = to_int32("activation", activation);
  args.limit = static_cast<float>(limit);
  args.pow2 = pow2 ? 1 : 0;
  return args;
}

// Each of the next four serves two ops. They start with their outputs, which are optional.

DataAndScale quantize(const OptionalTensor& out, const OptionalTensor& out_scale, const Tensor& x,
                      int64_t block_rows, int64_t block_cols, const OptionalTensor& counts, double amax_limit,
                      bool pow2, double amax_floor) {
  Conversion call("x", x, counts, out);
  call.choose_result(NG_E4M3, 1);
  const Tensor scale = call.write_scale(out_scale, {block_rows, block_cols});
  ng_quantize_args args = quantizer(/*static_scale=*/false, amax_limit, pow2);
  args.amax_floor = static_cast<float>(amax_floor);
  return {call.run(args), scale};
}

Tensor quantize_static(const OptionalTensor& out, const Tensor& x, const Tensor& scale, int64_t block_rows,
                       int64_t block_cols, const OptionalTensor& counts, double amax_limit, bool pow2) {
  Conversion call("x", x, counts, out);
  call.choose_result(NG_E4M3, 1);
  call.read_scale(scale, {block_rows, block_cols});
  return call.run(quantizer(/*static_scale=*/true, amax_limit, pow2));
}

Tensor act_and_mul(const OptionalTensor& out, const Tensor& gate_up, int64_t activation, double limit,
                   const OptionalTensor& counts) {
  Conversion call("gate_up", gate_up, counts, out);
  call.choose_result(std::nullopt, 2);
  return call.run(gate(activation, limit, /*pow2=*/false));
}

DataAndScale act_and_quantize(const OptionalTensor& out, const OptionalTensor& out_scale,
                              const Tensor& gate_up, int64_t block_rows, int64_t block_cols,
                              int64_t activation, double limit, const OptionalTensor& counts, bool pow2) {
  Conversion call("gate_up", gate_up, counts, out);
  call.choose_result(NG_E4M3, 2);
  const Tensor scale = call.write_scale(out_scale, {block_rows, block_cols});
  return {call.run(gate(activation, limit, pow2)), scale};
}

// The op that allocates its results, and the one that writes into the caller's.
template <auto function>
struct Variants;

template <class... Inputs, Tensor (*function)(const OptionalTensor&, Inputs...)>
struct Variants<function> {
  static constexpr const char* kOutputs = "Tensor(a!) out";
  static constexpr const char* kResults = "Tensor";
  static Tensor allocating(Inputs... inputs) { return function(std::nullopt, inputs...); }
  static void writing(const Tensor& out, Inputs... inputs) { function(out, inputs...); }
};

template <class... Inputs, DataAndScale (*function)(const OptionalTensor&, const OptionalTensor&, Inputs...)>
struct Variants<function> {
  static constexpr const char* kOutputs = "Tensor(a!) out, Tensor(b!) out_scale";
  static constexpr const char* kResults = "(Tensor, Tensor)";
  static DataAndScale allocating(Inputs... inputs) { return function(std::nullopt, std::nullopt, inputs...); }
  static void writing(const Tensor& out, const Tensor& scale, Inputs... inputs) {
    function(out, scale, inputs...);
  }
};

template <auto function>
void define(auto& ops, const std::string& name, const std::string& inputs) {
  ops.def((name + "(" + inputs + ") -> " + Variants<function>::kResults).c_str());
  ops.def((name + "_out(" + Variants<function>::kOutputs + ", " + inputs + ") -> ()").c_str());
}

template <auto function>
void implement(auto& ops, const std::string& name) {
  ops.impl(name.c_str(), TORCH_BOX(&Variants<function>::allocating));
  ops.impl((name + "_out").c_str(), TORCH_BOX(&Variants<function>::writing));
}

// For a result that keeps its own copy of the static scales. The C ABI never sees that copy.
void quantize_static_copy_out(const Tensor& out, const Tensor& out_scale, const Tensor& x,
                              const Tensor& scale, int64_t block_rows, int64_t block_cols,
                              const OptionalTensor& counts, double amax_limit, bool pow2) {
  const Operands operands("x", x);
  const ng_tensor target = operands.view("out.scale", out_scale);
  const ng_tensor source = operands.view("scale", scale);
  const Output written{"out.scale", target};
  written.require_distinct_elements();
  written.require_apart("x", operands.view("x", x));
  written.require_apart("counts", operands.view("counts", counts));
  written.require_apart("out.data", operands.view("out", out));
  written.require_apart("scale", source, /*may_be_same=*/true);
  quantize_static(out, x, scale, block_rows, block_cols, counts, amax_limit, pow2);
  if (!same_view(target, source)) copy(scale, out_scale);
}

DataAndScale quantize_int4(const Tensor& w, int64_t group) {
  Conversion call("w", w, std::nullopt, std::nullopt);
  call.choose_result(NG_INT4, 1);
  const Tensor scale = call.write_scale(std::nullopt, {1, group});
  return {call.run(ng_quantize_args{}), scale};
}

// The kernels read nibbles in a checkpoint's order, so packing only has to put them in their place.
void pack_int4_out(const Tensor& out, const Tensor& nibbles, const Tensor& scale) {
  const Operands operands("nibbles", nibbles);
  const ng_tensor target = operands.nibbles("out", out);
  const ng_tensor source = operands.nibbles("nibbles", nibbles);
  const Output written{"out", target};
  written.require_distinct_elements();
  written.require_apart("nibbles", source, /*may_be_same=*/true);
  written.require_apart("scale", operands.view("scale", scale));
  if (!same_view(target, source)) copy(nibbles, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  const std::string block = "int block_rows, int block_cols, ";
  const std::string quantizing = block + "Tensor? counts, float amax_limit, bool pow2";
  const std::string gating = "int activation, float limit, Tensor? counts";
  define<quantize>(ops, "quantize", "Tensor x, " + quantizing + ", float amax_floor=0.0");
  define<quantize_static>(ops, "quantize_static", "Tensor x, Tensor scale, " + quantizing);
  define<act_and_mul>(ops, "act_and_mul", "Tensor gate_up, " + gating);
  define<act_and_quantize>(ops, "act_and_quantize", "Tensor gate_up, " + block + gating + ", bool pow2");
  ops.def(("quantize_static_copy_out(Tensor(a!) out, Tensor(b!) out_scale, Tensor x, Tensor scale, " +
           quantizing + ") -> ()")
              .c_str());
  ops.def("quantize_int4(Tensor w, int group) -> (Tensor, Tensor)");
  ops.def("pack_int4_out(Tensor(a!) out, Tensor nibbles, Tensor scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  implement<quantize>(ops, "quantize");
  implement<quantize_static>(ops, "quantize_static");
  implement<act_and_mul>(ops, "act_and_mul");
  implement<act_and_quantize>(ops, "act_and_quantize");
  ops.impl("quantize_static_copy_out", TORCH_BOX(&quantize_static_copy_out));
  ops.impl("quantize_int4", TORCH_BOX(&quantize_int4));
  ops.impl("pack_int4_out", TORCH_BOX(&pack_int4_out));
}

}  // namespace ng::binding
