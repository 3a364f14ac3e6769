// ng_sort_pairs and its query, ng_scatter_rows and ng_gather_rows.
#include "api/boundary.hpp"

namespace ng::api {
namespace {

Tensor read_pairs(const ng_tensor* given, const char* name, Reader& read, int64_t tokens = kAny) {
  const Tensor pairs = read.tensor(given, name, kIndices, shape("[T, k]", {tokens, kAny}));
  require(pairs.cols >= 1, name, " has 0 slots for each token; it must have at least 1");
  return pairs;
}

SortProblem read_sort_pairs(const ng_sort_pairs_args& args, Reader& read) {
  const int buckets = args.buckets;
  require(buckets >= 1 && buckets <= kMaxExperts, "buckets is ", buckets, "; it must be 1 to ", kMaxExperts);
  require(args.repeats >= NG_SEPARATE_ROW && args.repeats <= NG_NO_ROW, "repeats is ", args.repeats,
          "; it must be NG_SEPARATE_ROW (0), NG_SHARED_ROW (1) or NG_NO_ROW (2)");
  require(args.hidden >= 0, "hidden is ", args.hidden, "; it must not be negative");
  require(args.intermediate >= 0 && args.intermediate <= INT32_MAX / 2, "intermediate is ", args.intermediate,
          "; it must be 0 to ", INT32_MAX / 2);
  const Tensor ids = read_pairs(args.ids, "ids", read);
  require(ids.cols <= kMaxTopK, "ids has ", ids.cols, " slots for each token; the limit is ", kMaxTopK);
  require(ids.rows * ids.cols <= kMaxSortedRows, "ids has ", ids.rows, " tokens of ", ids.cols,
          " slots; T x k must be below 2^31");
  const Tensor bucket_map = read.optional(args.bucket_map, "bucket_map", kIndices, any_shape(1));
  require(args.bucket_map == nullptr || bucket_map.present(),
          "bucket_map has length 0; it must not be empty");

  const auto output = [&](const ng_tensor* given, const char* name, const Shape& wanted) {
    return read.optional(given, name, kIndices, wanted, Access::kWrite);
  };
  const Shape sizes = shape("[buckets, 3]", {buckets, GemmSizes::kAxes});
  return {.ids = ids,
          .bucket_map = bucket_map,
          .capacities = read.optional(args.capacities, "capacities", kIndices, shape("[buckets]", {buckets})),
          .rows = read.tensor(args.rows, "rows", kIndices, rows_of("[T, k]", ids, ids.cols), Access::kWrite),
          .counts = output(args.counts, "counts", shape("[buckets]", {buckets})),
          .offsets = output(args.offsets, "offsets", shape("[buckets + 1]", {buckets + 1})),
          .row_tokens = output(args.row_tokens, "row_tokens", any_shape(1)),
          .row_buckets = output(args.row_buckets, "row_buckets", any_shape(1)),
          .buckets = buckets,
          .repeats = static_cast<ng_repeats>(args.repeats),
          .gate_up = {output(args.gate_up_sizes, "gate_up_sizes", sizes), 2 * args.intermediate, args.hidden},
          .down = {output(args.down_sizes, "down_sizes", sizes), args.hidden, args.intermediate}};
}

ScatterProblem read_scatter_rows(const ng_scatter_rows_args& args, Reader& read) {
  // Rows are only copied, so e4m3 is a plain dtype here.
  constexpr Kind kBits{SetOf<ng_format>(NG_FLOAT32, NG_BFLOAT16, NG_FLOAT16, NG_E4M3)};
  constexpr Kind kWords{SetOf<ng_format>(NG_FLOAT32, NG_INT32)};
  const Tensor x = read.tensor(args.x, "x", kBits, any_shape(2));
  const Tensor rows = read_pairs(args.rows, "rows", read, x.rows);
  const Tensor out = read.tensor(args.out, "out", only(x.dtype), kMatrices, Access::kWrite);
  require_shape(out, rows_of(out.rank == 2 ? "[N, H]" : "[G, C, H]", out, x.cols));
  if (args.scales == nullptr && args.out_scales == nullptr) return {x, rows, {}, out, {}};
  const Tensor scales = read.tensor(args.scales, "scales", kWords, shape("[T, S]", {x.rows, kAny}));
  const Shape wanted = rows_of(out.rank == 2 ? "[N, S]" : "[G, C, S]", out, scales.cols);
  return {x, rows, scales, out,
          read.tensor(args.out_scales, "out_scales", only(scales.dtype), wanted, Access::kWrite)};
}

GatherProblem read_gather_rows(const ng_gather_rows_args& args, Reader& read) {
  const Tensor x = read.tensor(args.x, "x", kFloats, any_shape(2));
  const Tensor rows = read_pairs(args.rows, "rows", read);
  const Shape pairs = rows_of("[T, k]", rows, rows.cols);
  return {.x = x,
          .rows = rows,
          .weights = read.optional(args.weights, "weights", kFloats, pairs),
          .ids = read.optional(args.ids, "ids", kIndices, pairs),
          .out = read.tensor(args.out, "out", kFloats, rows_of("[T, H]", rows, x.cols), Access::kWrite)};
}

}  // namespace
}  // namespace ng::api

ng_status ng_sort_pairs_workspace(const ng_sort_pairs_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_sort_pairs, args, device, bytes);
}

ng_status ng_sort_pairs(const ng_sort_pairs_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_sort_pairs, args, context);
}

ng_status ng_scatter_rows(const ng_scatter_rows_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_scatter_rows, args, context);
}

ng_status ng_gather_rows(const ng_gather_rows_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_gather_rows, args, context);
}
