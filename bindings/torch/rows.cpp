// The row operations. They take any strides and write into the caller's tensors, so nothing is staged.
#include <torch/csrc/stable/library.h>

#include "call.hpp"

namespace ng::binding {
namespace {

void sort_pairs(const Tensor& ids, int64_t buckets, const OptionalTensor& bucket_map,
                const OptionalTensor& capacities, int64_t repeats, const Tensor& rows,
                const OptionalTensor& counts, const OptionalTensor& offsets, const OptionalTensor& row_tokens,
                const OptionalTensor& row_buckets, const OptionalTensor& gate_up_sizes,
                const OptionalTensor& down_sizes, int64_t hidden, int64_t intermediate) {
  Call call("ids", ids);
  const ng_sort_pairs_args args{.size = sizeof args,
                                .ids = call.add("ids", ids),
                                .bucket_map = call.add("bucket_map", bucket_map),
                                .capacities = call.add("capacities", capacities),
                                .rows = call.add("rows", rows),
                                .counts = call.add("counts", counts),
                                .offsets = call.add("offsets", offsets),
                                .row_tokens = call.add("row_tokens", row_tokens),
                                .row_buckets = call.add("row_buckets", row_buckets),
                                .buckets = to_int32("buckets", buckets),
                                .repeats = to_int32("repeats", repeats),
                                .gate_up_sizes = call.add("gate_up_sizes", gate_up_sizes),
                                .down_sizes = call.add("down_sizes", down_sizes),
                                .hidden = to_int32("hidden", hidden),
                                .intermediate = to_int32("intermediate", intermediate)};
  call.run(args, ng_sort_pairs);
}

void scatter_rows(const Tensor& x, const Tensor& rows, const OptionalTensor& scales, const Tensor& out,
                  const OptionalTensor& out_scales) {
  Call call("x", x);
  const ng_scatter_rows_args args{.size = sizeof args,
                                  .x = call.add("x", x),
                                  .rows = call.add("rows", rows),
                                  .scales = call.add("scales", scales),
                                  .out = call.add("out", out),
                                  .out_scales = call.add("out_scales", out_scales)};
  call.run(args, ng_scatter_rows);
}

void gather_rows(const Tensor& x, const Tensor& rows, const OptionalTensor& weights,
                 const OptionalTensor& ids, const Tensor& out) {
  Call call("x", x);
  const ng_gather_rows_args args{.size = sizeof args,
                                 .x = call.add("x", x),
                                 .rows = call.add("rows", rows),
                                 .weights = call.add("weights", weights),
                                 .ids = call.add("ids", ids),
                                 .out = call.add("out", out)};
  call.run(args, ng_gather_rows);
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
