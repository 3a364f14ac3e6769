// ng_gemm and its queries.
#include "api/boundary.hpp"

namespace ng::api {
namespace {

Grouping grouping_of(const ng_gemm_args& args) {
  const auto refuse_both = [](const void* first, const void* second, const char* names) {
    require(first == nullptr || second == nullptr, names,
            " are both set; at most one of offsets, counts and band_groups may be");
  };
  refuse_both(args.offsets, args.counts, "offsets and counts");
  refuse_both(args.offsets, args.band_groups, "offsets and band_groups");
  refuse_both(args.counts, args.band_groups, "counts and band_groups");
  if (args.offsets != nullptr) return Grouping::kOffsets;
  if (args.counts != nullptr) return Grouping::kCounts;
  return args.band_groups != nullptr ? Grouping::kBands : Grouping::kNone;
}

Tensor read_groups(const ng_gemm_args& args, Reader& read, int64_t rows, int64_t groups) {
  if (args.offsets != nullptr)
    return read.tensor(args.offsets, "offsets", kIndices, shape("[G + 1]", {groups + 1}));
  if (args.counts != nullptr) return read.tensor(args.counts, "counts", kIndices, shape("[G]", {groups}));
  return read.optional(args.band_groups, "band_groups", kIndices,
                       shape("[ceil(M / 128)]", {ceil_div(rows, kBandRows)}));
}

Tensor read_bias(const ng_tensor* given, Reader& read, const Tensor& b) {
  if (given == nullptr) return {};
  const Tensor bias = read.tensor(given, "bias", kFloats, {"", 1, b.rank - 1});
  require_shape(bias, bias.rank == 1 ? shape("[N]", {b.rows}) : shape("[G, N]", {b.groups, b.rows}));
  return bias;
}

GemmProblem read_gemm(const ng_gemm_args& args, Reader& read) {
  const Grouping grouping = grouping_of(args);
  const bool masked = grouping == Grouping::kCounts;
  const Tensor a = read.tensor(args.a, "a", kActivations, any_shape(masked ? 3 : 2));
  const Tensor b = read.tensor(args.b, "b", kWeights, any_shape(grouping == Grouping::kNone ? 2 : 3));
  require_group_count(b, "groups");
  require_depth(b, b.cols, "K");
  require(b.rows <= INT32_MAX, "b has N = ", b.rows, "; it must be below 2^31");
  require_shape(a, masked ? shape("[G, C, K]", {b.groups, kAny, b.cols}) : shape("[M, K]", {kAny, b.cols}));
  require_countable_rows(a);
  const Tensor out = read.tensor(args.out, "out", kFloats,
                                 rows_of(masked ? "[G, C, N]" : "[M, N]", a, b.rows), Access::kWrite);
  require_aligned_rows(a);
  require_aligned_rows(b);
  require_contiguous_rows(out);
  for (const int64_t stride : {out.group_stride, out.row_stride}) {
    require(stride >= 0, "out has a stride of ", stride, "; its strides must not be negative");
  }
  require(args.add == nullptr || grouping == Grouping::kNone,
          "add is set and b has groups; only a dense GEMM takes it");
  read.touches_nothing = out.empty();
  return {.a = a,
          .b = b,
          .bias = read_bias(args.bias, read, b),
          .out = out,
          .grouping = grouping,
          .groups = read_groups(args, read, a.rows, b.groups),
          .a_scaling = input_scaling(a, b, read.static_scale(args.a_scale, "a_scale"), "a_scale",
                                     args.weight_only != 0),
          .options = read_options(args.options),
          .add = read.optional(args.add, "add", only(out.dtype), shape("[M, N]", {a.rows, b.rows}),
                               Access::kReadOrOut)};
}

}  // namespace
}  // namespace ng::api

ng_status ng_gemm_workspace(const ng_gemm_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace(ng::api::read_gemm, args, device, bytes);
}

ng_status ng_gemm_plans(const ng_gemm_args* args, int32_t device, const char** text) {
  return ng::api::query_plans(ng::api::read_gemm, args, device, text);
}

ng_status ng_gemm(const ng_gemm_args* args, const ng_context* context) {
  return ng::api::run(ng::api::read_gemm, args, context);
}
