// The products: of quantised activations, dense or in groups, and the linear layer, which quantises its own.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "planned.hpp"

namespace ng::binding {
namespace {

struct QuantizedArgument {
  static std::string schema(const std::string& name) {
    return "Tensor " + name + ", Tensor " + name + "_scale, int " + name + "_block_rows, int " + name +
           "_block_cols";
  }

  Stack& stack;
  Tensor data = stack.take<Tensor>();
  Tensor scale = stack.take<Tensor>();
  Block block = stack.take_block();
};

using ProductCall = PlannedCall<ng_gemm_args, ng_gemm_workspace, ng_gemm_plans, ng_gemm>;

// Operands of a wrong rank pass, to be refused by the C ABI.
ng_tensor product_layout(const ng_tensor& a, const ng_tensor& b, int32_t format) {
  ng_tensor out = a;
  if (a.rank >= 1 && b.rank >= 2) out.shape[a.rank - 1] = b.shape[b.rank - 2];
  return result_like(out, format);
}

class GemmCall : public ProductCall {
 public:
  static constexpr const char* kName = "gemm";

  struct Arguments {
    static std::string schema() {
      return QuantizedArgument::schema("a") + ", " + QuantizedArgument::schema("b") +
             ", int out_format, Tensor? bias=None, Tensor? counts=None, Tensor? offsets=None, "
             "Tensor? band_groups=None, " +
             OptionArguments::schema();
    }

    Stack& stack;
    QuantizedArgument a{stack};
    QuantizedArgument b{stack};
    int64_t out_format = stack.take<int64_t>();
    OptionalTensor bias = stack.take<OptionalTensor>();
    OptionalTensor counts = stack.take<OptionalTensor>();
    OptionalTensor offsets = stack.take<OptionalTensor>();
    OptionalTensor band_groups = stack.take<OptionalTensor>();
    OptionArguments options{stack};
  };

  GemmCall(const Arguments& given, const OptionalTensor& out)
      : ProductCall("a", given.a.data, given.options),
        a_(operands_.quantized("a", given.a.data, "a.scale", given.a.scale, given.a.block)),
        b_(operands_.quantized("b", given.b.data, "b.scale", given.b.scale, given.b.block)),
        bias_(operands_.view("bias", given.bias)),
        counts_(operands_.view("counts", given.counts)),
        offsets_(operands_.view("offsets", given.offsets)),
        band_groups_(operands_.view("band_groups", given.band_groups)),
        out_(out ? operands_.view("out", *out)
                 : product_layout(a_, b_, to_int32("out_format", given.out_format))) {
    args_.a = &a_;
    args_.b = &b_;
    args_.bias = if_present(bias_);
    args_.counts = if_present(counts_);
    args_.offsets = if_present(offsets_);
    args_.band_groups = if_present(band_groups_);
    args_.out = &out_;

    const bool grouped = given.counts || given.offsets || given.band_groups;
    staging_.output(out, out_, Staging::Rows::kContiguous,
                    grouped ? Staging::Written::kSomeRows : Staging::Written::kWhole);
    staging_.input("a", given.a.data, a_, Staging::Rows::kAligned, /*may_be_out=*/false);
    staging_.keep_apart("b", b_);
    staging_.keep_apart("bias", bias_);
    staging_.keep_apart("counts", counts_);
    staging_.keep_apart("offsets", offsets_);
    staging_.keep_apart("band_groups", band_groups_);
  }

 private:
  ng_tensor a_, b_, bias_, counts_, offsets_, band_groups_, out_;
};

// A contiguous tensor in another shape. The dispatcher's `view` would cost a few microseconds.
Tensor reinterpret(const Tensor& tensor, const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), static_cast<int64_t>(shape.size()),
                                                        shape.data(), strides.data(), 0, &handle));
  return Tensor(handle);
}

// [..., K] as [M, K]. This copies only where the leading axes have no common stride.
Tensor as_matrix(const Tensor& x) {
  const auto sizes = x.sizes();
  if (sizes.size() == 2) return x;
  if (sizes.empty()) refuse("x has shape []; it must be [..., K]");
  const std::vector<int64_t> shape{
      std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies()), sizes.back()};
  return x.is_contiguous() ? reinterpret(x, shape) : torch::stable::reshape(x, shape);
}

class LinearCall : public ProductCall {
 public:
  static constexpr const char* kName = "linear";
  static constexpr bool kTakesOut = false;

  struct Arguments {
    static std::string schema() {
      return "Tensor x, " + QuantizedArgument::schema("w") +
             ", Tensor? bias=None, Tensor? input_scale=None, " + OptionArguments::schema();
    }

    Stack& stack;
    Tensor x = stack.take<Tensor>();
    QuantizedArgument w{stack};
    OptionalTensor bias = stack.take<OptionalTensor>();
    OptionalTensor input_scale = stack.take<OptionalTensor>();
    OptionArguments options{stack};
  };

  LinearCall(const Arguments& given, const OptionalTensor& /*out*/)
      : ProductCall("x", given.x, given.options),
        given_x_(given.x),
        matrix_(as_matrix(given.x)),
        x_(operands_.view("x", matrix_)),
        w_(operands_.quantized("w", given.w.data, "w.scale", given.w.scale, given.w.block)),
        bias_(operands_.view("bias", given.bias)),
        out_(product_layout(x_, w_, x_.format)) {
    if (x_.format != NG_BFLOAT16 && x_.format != NG_FLOAT16) {
      refuse("x has dtype ", dtype_name(matrix_), "; it must be bfloat16 or float16");
    }
    if (w_.rank != 2) refuse("w has ", w_.rank, " axes; it must be [N, K]");
    if (x_.shape[1] != w_.shape[1]) {
      refuse("x has a last axis of ", x_.shape[1], "; it must be the K of w, which is ", w_.shape[1]);
    }
    args_.a = &x_;
    args_.b = &w_;
    args_.bias = if_present(bias_);
    args_.out = &out_;
    args_.a_scale = operands_.scalar("input_scale", given.input_scale);

    staging_.output(std::nullopt, out_, Staging::Rows::kContiguous, Staging::Written::kWhole);
    staging_.input("x", matrix_, x_, Staging::Rows::kAligned, /*may_be_out=*/false);
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return with_own_names([&] { return ProductCall::workspace_bytes(); });
  }

  [[nodiscard]] std::string plans() const {
    return with_own_names([&] { return ProductCall::plans(); });
  }

  Tensor run() {
    Tensor result = with_own_names([&] { return ProductCall::run(); });
    const auto sizes = given_x_.sizes();
    if (sizes.size() == 2) return result;
    std::vector<int64_t> shape(sizes.begin(), sizes.end());
    shape.back() = out_.shape[1];
    return reinterpret(result, shape);
  }

 private:
  template <class Step>
  static std::invoke_result_t<Step> with_own_names(Step step) {
    try {
      return step();
    } catch (const std::invalid_argument& error) {
      refuse(error.what(), " (in linear, a is x and b is w)");
    }
  }

  const Tensor& given_x_;
  Tensor matrix_;
  ng_tensor x_, w_, bias_, out_;
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  PlannedOps<GemmCall>::define(ops);
  PlannedOps<LinearCall>::define(ops);
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  PlannedOps<GemmCall>::implement(ops);
  PlannedOps<LinearCall>::implement(ops);
}

}  // namespace ng::binding
