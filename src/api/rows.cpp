// ng_sort_pairs and its query, ng_scatter_rows and ng_gather_rows.
#include "core/rows.hpp"

#include <initializer_list>

#include "api/boundary.hpp"
#include "api/footprint.hpp"
#include "api/tensor.hpp"

namespace ng::api {
namespace {

using TensorList = std::initializer_list<const Tensor*>;

Tensor read_if_given(const ng_tensor* tensor, const char* name, Formats formats, int rank) {
  return tensor == nullptr ? Tensor{} : read_tensor(tensor, name, formats, rank);
}

void require_shape_if_given(const Tensor& tensor, std::initializer_list<int64_t> shape, const char* meaning) {
  if (tensor.rank > 0) require_shape(tensor, shape, meaning);
}

Tensor read_pairs(const ng_tensor* tensor, const char* name) {
  const Tensor pairs = read_tensor(tensor, name, kIndexFormats, 2);
  require(pairs.cols >= 1, name, " has 0 slots for each token; it must have at least 1");
  return pairs;
}

ng_repeats read_repeats(int32_t repeats) {
  require(repeats >= NG_SEPARATE_ROW && repeats <= NG_NO_ROW, "repeats is ", repeats,
          "; it must be NG_SEPARATE_ROW (0), NG_SHARED_ROW (1) or NG_NO_ROW (2)");
  return static_cast<ng_repeats>(repeats);
}

// Rows that are only copied: whatever an e4m3 tensor says about its scales is left aside.
Tensor read_bits(const ng_tensor* tensor, const char* name, Formats formats, int max_rank) {
  ng_tensor bare = read_sized(tensor, name);
  bare.size = sizeof bare;
  bare.scale = nullptr;
  for (int64_t& stride : bare.scale_strides) stride = 0;
  for (int64_t& side : bare.block) side = NG_WHOLE_AXIS;
  return read_tensor(&bare, name, formats, 2, max_rank);
}

void check_tensors(TensorList inputs, TensorList outputs, const Context& context) {
  const auto workspace = Footprint::of_workspace(context);
  for (const TensorList& list : {inputs, outputs}) {
    for (const Tensor* tensor : list) {
      require(tensor->empty() || tensor->data != nullptr, tensor->name,
              ".data is NULL; only an empty tensor may have no data");
      workspace.require_apart_from(Footprint::of_data(*tensor));
    }
  }
  for (const Tensor* output : outputs) {
    const auto written = Footprint::of_data(*output);
    written.require_distinct_elements();
    for (const TensorList& list : {inputs, outputs}) {
      for (const Tensor* other : list) {
        if (other != output) written.require_apart_from(Footprint::of_data(*other));
      }
    }
  }
}

struct SortCall {
  Tensor ids, bucket_map, capacities, rows, counts, offsets, row_tokens, row_buckets, gate_up_sizes,
      down_sizes;
  SortProblem problem;

  explicit SortCall(const ng_sort_pairs_args& args)
      : ids(read_pairs(args.ids, "ids")),
        bucket_map(read_if_given(args.bucket_map, "bucket_map", kIndexFormats, 1)),
        capacities(read_if_given(args.capacities, "capacities", kIndexFormats, 1)),
        rows(read_pairs(args.rows, "rows")),
        counts(read_if_given(args.counts, "counts", kIndexFormats, 1)),
        offsets(read_if_given(args.offsets, "offsets", kIndexFormats, 1)),
        row_tokens(read_if_given(args.row_tokens, "row_tokens", kIndexFormats, 1)),
        row_buckets(read_if_given(args.row_buckets, "row_buckets", kIndexFormats, 1)),
        gate_up_sizes(read_if_given(args.gate_up_sizes, "gate_up_sizes", kIndexFormats, 2)),
        down_sizes(read_if_given(args.down_sizes, "down_sizes", kIndexFormats, 2)) {
    const int buckets = args.buckets;
    require(buckets >= 1 && buckets <= kMaxExperts, "buckets is ", buckets, "; it must be 1 to ",
            kMaxExperts);
    require(ids.cols <= kMaxTopK, "ids has ", ids.cols, " slots for each token; the limit is ", kMaxTopK);
    require(ids.rows * ids.cols <= kMaxSortedRows, "ids has ", ids.rows, " tokens of ", ids.cols,
            " slots; T x k must be below 2^31");
    require(args.bucket_map == nullptr || bucket_map.present(),
            "bucket_map has length 0; it must not be empty");
    require_shape(rows, {ids.rows, ids.cols}, "[T, k]");
    require_shape_if_given(capacities, {buckets}, "[buckets]");
    require_shape_if_given(counts, {buckets}, "[buckets]");
    require_shape_if_given(offsets, {buckets + 1}, "[buckets + 1]");
    require_shape_if_given(gate_up_sizes, {buckets, ProductSizes::kAxes}, "[buckets, 3]");
    require_shape_if_given(down_sizes, {buckets, ProductSizes::kAxes}, "[buckets, 3]");
    require(args.hidden >= 0, "hidden is ", args.hidden, "; it must not be negative");
    require(args.intermediate >= 0 && args.intermediate <= INT32_MAX / 2, "intermediate is ",
            args.intermediate, "; it must be 0 to ", INT32_MAX / 2);
    problem = {.ids = ids,
               .bucket_map = bucket_map,
               .capacities = capacities,
               .rows = rows,
               .counts = counts,
               .offsets = offsets,
               .row_tokens = row_tokens,
               .row_buckets = row_buckets,
               .buckets = buckets,
               .repeats = read_repeats(args.repeats),
               .gate_up = {gate_up_sizes, 2 * args.intermediate, args.hidden},
               .down = {down_sizes, args.hidden, args.intermediate}};
  }

  void check_memory(const Context& context) const {
    check_tensors({&ids, &bucket_map, &capacities},
                  {&rows, &counts, &offsets, &row_tokens, &row_buckets, &gate_up_sizes, &down_sizes},
                  context);
  }
};

struct ScatterCall {
  Tensor x, rows, out, scales, out_scales;
  ScatterProblem problem;

  explicit ScatterCall(const ng_scatter_rows_args& args)
      : x(read_bits(args.x, "x", kFloatFormats | only(NG_E4M3), 2)),
        rows(read_pairs(args.rows, "rows")),
        out(read_bits(args.out, "out", only(x.format), 3)) {
    require_shape(rows, {x.rows, rows.cols}, "[T, k]");
    require_rows_of(out, out, x.cols, out.rank == 2 ? "[N, H]" : "[G, C, H]");
    if (args.scales != nullptr || args.out_scales != nullptr) {
      scales = read_tensor(args.scales, "scales", only(NG_FLOAT32) | only(NG_INT32), 2);
      out_scales = read_tensor(args.out_scales, "out_scales", only(scales.format), out.rank);
      require_shape(scales, {x.rows, scales.cols}, "[T, S]");
      require_rows_of(out_scales, out, scales.cols, out.rank == 2 ? "[N, S]" : "[G, C, S]");
    }
    problem = {x, rows, scales, out, out_scales};
  }

  void check_memory(const Context& context) const {
    check_tensors({&x, &rows, &scales}, {&out, &out_scales}, context);
  }
};

struct GatherCall {
  Tensor x, rows, weights, ids, out;
  GatherProblem problem;

  explicit GatherCall(const ng_gather_rows_args& args)
      : x(read_tensor(args.x, "x", kFloatFormats, 2)),
        rows(read_pairs(args.rows, "rows")),
        weights(read_if_given(args.weights, "weights", kFloatFormats, 2)),
        ids(read_if_given(args.ids, "ids", kIndexFormats, 2)),
        out(read_tensor(args.out, "out", kFloatFormats, 2)),
        problem{x, rows, weights, ids, out} {
    require_shape_if_given(weights, {rows.rows, rows.cols}, "[T, k]");
    require_shape_if_given(ids, {rows.rows, rows.cols}, "[T, k]");
    require_shape(out, {rows.rows, x.cols}, "[T, H]");
  }

  void check_memory(const Context& context) const {
    check_tensors({&x, &rows, &weights, &ids}, {&out}, context);
  }
};

}  // namespace
}  // namespace ng::api

ng_status ng_sort_pairs_workspace(const ng_sort_pairs_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::SortCall>(args, device, bytes, &ng::Backend::sort_pairs_workspace);
}

ng_status ng_sort_pairs(const ng_sort_pairs_args* args, const ng_context* context) {
  return ng::api::run<ng::api::SortCall>(args, context, &ng::Backend::sort_pairs);
}

ng_status ng_scatter_rows(const ng_scatter_rows_args* args, const ng_context* context) {
  return ng::api::run<ng::api::ScatterCall>(args, context, &ng::Backend::scatter_rows);
}

ng_status ng_gather_rows(const ng_gather_rows_args* args, const ng_context* context) {
  return ng::api::run<ng::api::GatherCall>(args, context, &ng::Backend::gather_rows);
}
