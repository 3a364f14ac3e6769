// The calls that make quantised tensors: the quantisers, the activation, and the packing of int4.
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "activation.hpp"
#include "call.hpp"
#include "core/formats.hpp"

namespace ng::binding {
namespace {

using DataAndScale = std::tuple<Tensor, Tensor>;
using Parameter = std::optional<double>;

// A call that turns each live row of its input into a row of its output.
class Conversion {
 public:
  Conversion(const char* name, const Tensor& input, const OptionalTensor& counts)
      : call_(name, input),
        input_(call_.add(name, input, {.rows = Rows::kContiguous})),
        counts_(call_.add("counts", counts)) {}

  // The result has the input's shape, but for `inputs_per_column`, and by default its dtype.
  void add_output(const OptionalTensor& out, std::optional<int32_t> dtype, int64_t inputs_per_column,
                  Access access = Access::kWrite) {
    ng_tensor shape = *input_;
    if (shape.rank > 0) shape.shape[shape.rank - 1] /= inputs_per_column;
    out_ = call_.add_output("out", out, result_like(shape, dtype.value_or(input_->format)),
                            {access, Rows::kContiguous, counts_ != nullptr});
  }

  void read_scale(const Tensor& scale, Block block) { call_.add_scale(out_, "scale", scale, block); }

  // Allocates the scales unless they are given, and returns them.
  Tensor write_scale(const OptionalTensor& given, Block block, ng_format dtype = NG_FLOAT32) {
    ng_tensor layout = scale_layout(*out_, block, dtype);
    Tensor scale = given ? *given : allocate(layout, call_.device());
    call_.add_scale(out_, "out.scale", scale, block);
    // An empty axis still has its one whole-axis scale, which the C ABI does not write.
    if (!given && is_empty(*input_)) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(scale.get()));
    return scale;
  }

  Tensor quantize(bool static_scale, bool pow2, double amax_limit, double amax_floor) {
    const ng_quantize_args args{sizeof args,
                                input_,
                                out_,
                                counts_,
                                static_scale,
                                pow2,
                                static_cast<float>(amax_limit),
                                static_cast<float>(amax_floor)};
    call_.run(args, ng_quantize, ng_quantize_workspace);
    return call_.result(out_);
  }

  Tensor act_and_mul(int64_t activation, double limit, bool pow2, Parameter alpha = {}, Parameter beta = {}) {
    const ActivationCode code{to_int32("activation", activation)};
    HostFloat host_alpha, host_beta;
    const ng_act_and_mul_args args{sizeof args,
                                   input_,
                                   out_,
                                   counts_,
                                   code.activation(),
                                   static_cast<float>(limit),
                                   pow2,
                                   host_alpha.hold(alpha),
                                   host_beta.hold(beta),
                                   code.has(Flag::kLimitAfter)};
    call_.run(args, ng_act_and_mul, ng_act_and_mul_workspace);
    return call_.result(out_);
  }

 private:
  Call call_;
  ng_tensor *input_, *counts_, *out_ = nullptr;
};

// Each of the next four serves two ops. They start with their outputs, which are optional.

DataAndScale quantize(const OptionalTensor& out, const OptionalTensor& out_scale, const Tensor& x,
                      int64_t block_rows, int64_t block_cols, const OptionalTensor& counts, double amax_limit,
                      bool pow2, double amax_floor) {
  Conversion call("x", x, counts);
  call.add_output(out, NG_E4M3, 1);
  const Tensor scale = call.write_scale(out_scale, {block_rows, block_cols});
  return {call.quantize(/*static_scale=*/false, pow2, amax_limit, amax_floor), scale};
}

Tensor quantize_static(const OptionalTensor& out, const Tensor& x, const Tensor& scale, int64_t block_rows,
                       int64_t block_cols, const OptionalTensor& counts, double amax_limit, bool pow2) {
  Conversion call("x", x, counts);
  call.add_output(out, NG_E4M3, 1, Access::kWriteData);
  call.read_scale(scale, {block_rows, block_cols});
  return call.quantize(/*static_scale=*/true, pow2, amax_limit, 0.0);
}

// The parameters are alpha and beta, or nothing: even an argument that is left out costs time.
template <class... Parameters>
Tensor act_and_mul(const OptionalTensor& out, const Tensor& gate_up, int64_t activation, double limit,
                   const OptionalTensor& counts, Parameters... parameters) {
  Conversion call("gate_up", gate_up, counts);
  call.add_output(out, std::nullopt, 2);
  return call.act_and_mul(activation, limit, /*pow2=*/false, parameters...);
}

template <class... Parameters>
DataAndScale act_and_quantize(const OptionalTensor& out, const OptionalTensor& out_scale,
                              const Tensor& gate_up, int64_t block_rows, int64_t block_cols, bool pow2,
                              int64_t activation, double limit, const OptionalTensor& counts,
                              Parameters... parameters) {
  Conversion call("gate_up", gate_up, counts);
  call.add_output(out, NG_E4M3, 2);
  const Tensor scale = call.write_scale(out_scale, {block_rows, block_cols});
  return {call.act_and_mul(activation, limit, pow2, parameters...), scale};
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
  Call call("x", x);
  const ng_tensor* target = call.add("out.scale", out_scale, {Access::kWrite});
  call.add("x", x);
  call.add("counts", counts);
  call.add("out.data", out);
  const ng_tensor* source = call.add("scale", scale, {Access::kReadOrOut});
  call.require_apart();
  quantize_static(out, x, scale, block_rows, block_cols, counts, amax_limit, pow2);
  if (!is_same_view(*target, *source)) copy(scale, out_scale);
}

DataAndScale quantize_groups(const Tensor& w, ng_format dtype, int64_t group, ng_format scale_dtype) {
  Conversion call("w", w, std::nullopt);
  call.add_output(std::nullopt, dtype, 1);
  const Tensor scale = call.write_scale(std::nullopt, {1, group}, scale_dtype);
  return {call.quantize(/*static_scale=*/false, /*pow2=*/false, 0.0, 0.0), scale};
}

DataAndScale quantize_int4(const Tensor& w, int64_t group) {
  return quantize_groups(w, NG_INT4, group, NG_FLOAT32);
}

DataAndScale quantize_mxfp4(const Tensor& w) {
  return quantize_groups(w, NG_E2M1, group_k_of(WeightFormat::kMxfp4), NG_E8M0);
}

// The kernels read nibbles in a checkpoint's order, so packing only has to put them in their place.
void pack_int4_out(const Tensor& out, const Tensor& nibbles, const Tensor& scale) {
  Call call("nibbles", nibbles);
  const ng_tensor* target = call.add("out", out, {Access::kWrite}, NG_INT4);
  const ng_tensor* source = call.add("nibbles", nibbles, {Access::kReadOrOut}, NG_INT4);
  call.add("scale", scale);
  call.require_apart();
  if (!is_same_view(*target, *source)) copy(nibbles, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  const std::string block = "int block_rows, int block_cols, ";
  const std::string quantizing = block + "Tensor? counts, float amax_limit, bool pow2";
  const std::string gating = "int activation, float limit, Tensor? counts";
  const std::string parameters = ", float? alpha, float? beta";
  define<quantize>(ops, "quantize", "Tensor x, " + quantizing + ", float amax_floor=0.0");
  define<quantize_static>(ops, "quantize_static", "Tensor x, Tensor scale, " + quantizing);
  const std::string gating_blocks = "Tensor gate_up, " + block + "bool pow2, " + gating;
  define<act_and_mul<>>(ops, "act_and_mul", "Tensor gate_up, " + gating);
  define<act_and_mul<Parameter, Parameter>>(ops, "act_and_mul_extras",
                                            "Tensor gate_up, " + gating + parameters);
  define<act_and_quantize<>>(ops, "act_and_quantize", gating_blocks);
  define<act_and_quantize<Parameter, Parameter>>(ops, "act_and_quantize_extras", gating_blocks + parameters);
  ops.def(("quantize_static_copy_out(Tensor(a!) out, Tensor(b!) out_scale, Tensor x, Tensor scale, " +
           quantizing + ") -> ()")
              .c_str());
  ops.def("quantize_int4(Tensor w, int group) -> (Tensor, Tensor)");
  ops.def("quantize_mxfp4(Tensor w) -> (Tensor, Tensor)");
  ops.def("pack_int4_out(Tensor(a!) out, Tensor nibbles, Tensor scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  implement<quantize>(ops, "quantize");
  implement<quantize_static>(ops, "quantize_static");
  implement<act_and_mul<>>(ops, "act_and_mul");
  implement<act_and_mul<Parameter, Parameter>>(ops, "act_and_mul_extras");
  implement<act_and_quantize<>>(ops, "act_and_quantize");
  implement<act_and_quantize<Parameter, Parameter>>(ops, "act_and_quantize_extras");
  ops.impl("quantize_static_copy_out", TORCH_BOX(&quantize_static_copy_out));
  ops.impl("quantize_int4", TORCH_BOX(&quantize_int4));
  ops.impl("quantize_mxfp4", TORCH_BOX(&quantize_mxfp4));
  ops.impl("pack_int4_out", TORCH_BOX(&pack_int4_out));
}

}  // namespace ng::binding
