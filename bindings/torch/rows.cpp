// The row operations. They take any strides and write into the caller's tensors, so nothing is staged.
#include <torch/csrc/stable/library.h>

#include <array>

#include "tensors.hpp"

namespace ng::binding {
namespace {

// Keeps the views that a call's argument struct points to.
class Views {
 public:
  Views(const char* leader_name, const Tensor& leader) : operands_(leader_name, leader) {}

  [[nodiscard]] int32_t device() const { return operands_.device(); }

  // Null for an absent tensor.
  template <class Given>
  const ng_tensor* operator()(const char* name, const Given& tensor) {
    return if_present(views_.at(count_++) = operands_.view(name, tensor));
  }

 private:
  Operands operands_;
  std::array<ng_tensor, 10> views_{};
  size_t count_ = 0;
};

void sort_pairs(const Tensor& ids, int64_t buckets, const OptionalTensor& bucket_map,
                const OptionalTensor& capacities, int64_t repeats, const Tensor& rows,
                const OptionalTensor& counts, const OptionalTensor& offsets, const OptionalTensor& row_tokens,
                const OptionalTensor& row_buckets, const OptionalTensor& gate_up_sizes,
                const OptionalTensor& down_sizes, int64_t hidden, int64_t intermediate) {
  Views view("ids", ids);
  const ng_sort_pairs_args args{.size = sizeof args,
                                .ids = view("ids", ids),
                                .bucket_map = view("bucket_map", bucket_map),
                                .capacities = view("capacities", capacities),
                                .rows = view("rows", rows),
                                .counts = view("counts", counts),
                                .offsets = view("offsets", offsets),
                                .row_tokens = view("row_tokens", row_tokens),
                                .row_buckets = view("row_buckets", row_buckets),
                                .buckets = to_int32("buckets", buckets),
                                .repeats = to_int32("repeats", repeats),
                                .gate_up_sizes = view("gate_up_sizes", gate_up_sizes),
                                .down_sizes = view("down_sizes", down_sizes),
                                .hidden = to_int32("hidden", hidden),
                                .intermediate = to_int32("intermediate", intermediate)};
  size_t workspace_bytes = 0;
  check(ng_sort_pairs_workspace(&args, view.device(), &workspace_bytes));
  check(ng_sort_pairs(&args, Context(view.device(), workspace_bytes).get()));
}

void scatter_rows(const Tensor& x, const Tensor& rows, const OptionalTensor& scales, const Tensor& out,
                  const OptionalTensor& out_scales) {
  Views view("x", x);
  const ng_scatter_rows_args args{.size = sizeof args,
                                  .x = view("x", x),
                                  .rows = view("rows", rows),
                                  .scales = view("scales", scales),
                                  .out = view("out", out),
                                  .out_scales = view("out_scales", out_scales)};
  check(ng_scatter_rows(&args, Context(view.device(), 0).get()));
}

void gather_rows(const Tensor& x, const Tensor& rows, const OptionalTensor& weights,
                 const OptionalTensor& ids, const Tensor& out) {
  Views view("x", x);
  const ng_gather_rows_args args{.size = sizeof args,
                                 .x = view("x", x),
                                 .rows = view("rows", rows),
                                 .weights = view("weights", weights),
                                 .ids = view("ids", ids),
                                 .out = view("out", out)};
  check(ng_gather_rows(&args, Context(view.device(), 0).get()));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(narrowgauge, ops) {
  ops.def(
      "sort_pairs(Tensor ids, int buckets, Tensor? bucket_map, Tensor? capacities, int repeats, "
      "Tensor(a!) rows, Tensor(b!)? counts, Tensor(c!)? offsets, Tensor(d!)? row_tokens, "
      "Tensor(e!)? row_buckets, Tensor(f!)? gate_up_sizes, Tensor(g!)? down_sizes, int hidden, "
      "int intermediate) -> ()");
  ops.def(
      "scatter_rows(Tensor x, Tensor rows, Tensor? scales, Tensor(a!) out, Tensor(b!)? out_scales) -> ()");
  ops.def("gather_rows(Tensor x, Tensor rows, Tensor? weights, Tensor? ids, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(narrowgauge, CompositeExplicitAutograd, ops) {
  ops.impl("sort_pairs", TORCH_BOX(&sort_pairs));
  ops.impl("scatter_rows", TORCH_BOX(&scatter_rows));
  ops.impl("gather_rows", TORCH_BOX(&gather_rows));
}

}  // namespace ng::binding
