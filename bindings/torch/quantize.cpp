// The quantiser, with dynamic or static scales.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>

#include "staging.hpp"
#include "tensors.hpp"

namespace ng::binding {
namespace {

// Returns the data and the scales; these are `static_scale` where it is given.
std::tuple<Tensor, Tensor> run(const Tensor& x, const OptionalTensor& static_scale, Block block,
                               const OptionalTensor& counts, double amax_limit, bool pow2) {
  const Operands operands("x", x);
  const int32_t device = operands.device();
  ng_tensor x_view = operands.view("x", x);
  const ng_tensor counts_view = operands.view("counts", counts);
  OptionalTensor x_copy;
  if (!has_contiguous_rows(x_view)) {
    x_view = contiguous_like(x_view);
    copy(x, x_copy.emplace(materialize(x_view, device)));
  }

  ng_tensor out = contiguous_like(x_view);
  out.format = NG_E4M3;
  Tensor data = materialize(out, device);
  Tensor scale = static_scale ? *static_scale : allocate(scale_layout(out, block), device);
  // An empty axis still has its one whole-axis scale, which the C ABI does not write.
  if (!static_scale && x.numel() == 0) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(scale.get()));
  operands.add_scale(out, "scale", scale, block);

  ng_quantize_args args{};
  args.size = sizeof args;
  args.x = &x_view;
  args.out = &out;
  args.counts = if_present(counts_view);
  args.static_scale = static_scale ? 1 : 0;
  args.pow2 = pow2 ? 1 : 0;
  args.amax_limit = static_cast<float>(amax_limit);
  size_t workspace_bytes = 0;
  check(ng_quantize_workspace(&args, device, &workspace_bytes));
  check(ng_quantize(&args, Context(device, workspace_bytes).get()));
  return {std::move(data), std::move(scale)};
}

std::tuple<Tensor, Tensor> quantize(const Tensor& x, int64_t block_rows, int64_t block_cols,
                                    const OptionalTensor& counts, double amax_limit, bool pow2) {
  return run(x, std::nullopt, {block_rows, block_cols}, counts, amax_limit, pow2);
}

Tensor quantize_static(const Tensor& x, const Tensor& scale, int64_t block_rows, int64_t block_cols,
                       const OptionalTensor& counts, double amax_limit, bool pow2) {
  return std::get<0>(run(x, scale, {block_rows, block_cols}, counts, amax_limit, pow2));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  ops.def(
      "quantize(Tensor x, int block_rows, int block_cols, Tensor? counts, float amax_limit, bool pow2) "
      "-> (Tensor, Tensor)");
  ops.def(
      "quantize_static(Tensor x, Tensor scale, int block_rows, int block_cols, Tensor? counts, "
      "float amax_limit, bool pow2) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("quantize", TORCH_BOX(&quantize));
  ops.impl("quantize_static", TORCH_BOX(&quantize_static));
}

}  // namespace ng::binding
