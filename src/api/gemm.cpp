// ng_gemm and its queries.
#include <array>
#include <limits>

#include "api/boundary.hpp"
#include "api/footprint.hpp"
#include "api/operands.hpp"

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

struct GemmCall {
  Grouping grouping;
  Tensor a, b, out, bias, groups;
  GemmProblem problem;

  explicit GemmCall(const ng_gemm_args& args)
      : grouping(grouping_of(args)),
        a(read_activations(args.a, "a", grouping == Grouping::kCounts ? 3 : 2)),
        b(read_weights(args.b, "b", grouping == Grouping::kNone ? 2 : 3)),
        out(read_tensor(args.out, "out", kFloatFormats, a.rank)) {
    check_shapes();
    check_strides();
    read_groups(args);
    if (args.bias != nullptr) {
      bias = read_tensor(args.bias, "bias", kFloatFormats, 1);
      require_shape(bias, {b.rows}, "[N]");
    }
    problem = {.a = a,
               .b = b,
               .bias = bias,
               .out = out,
               .grouping = grouping,
               .groups = groups,
               .a_scaling = read_input_scaling(a, *args.b, args.a_scale, "a_scale"),
               .options = read_options(args.options)};
  }

  void check_shapes() const {
    require_group_count(b, "groups");
    require_depth(b, b.cols, "K");
    require(b.rows <= std::numeric_limits<int32_t>::max(), "b has N = ", b.rows, "; it must be below 2^31");
    if (grouping == Grouping::kCounts) {
      require_shape(a, {b.groups, a.rows, b.cols}, "[G, C, K]");
      require_shape(out, {b.groups, a.rows, b.rows}, "[G, C, N]");
    } else {
      require_shape(a, {a.rows, b.cols}, "[M, K]");
      require_shape(out, {a.rows, b.rows}, "[M, N]");
    }
    require_countable_rows(a);
  }

  void check_strides() const {
    require_aligned_rows(a);
    require_aligned_rows(b);
    require_contiguous_rows(out);
    for (const int64_t stride : {out.group_stride, out.row_stride}) {
      require(stride >= 0, "out has a stride of ", stride, "; its strides must not be negative");
    }
  }

  void read_groups(const ng_gemm_args& args) {
    if (grouping == Grouping::kOffsets) {
      groups = read_tensor(args.offsets, "offsets", kIndexFormats, 1);
      require_shape(groups, {b.groups + 1}, "[G + 1]");
    } else if (grouping == Grouping::kBands) {
      groups = read_tensor(args.band_groups, "band_groups", kIndexFormats, 1);
      require_shape(groups, {ceil_div(a.rows, kBandRows)}, "[ceil(M / 128)]");
    } else if (grouping == Grouping::kCounts) {
      groups = read_counts(args.counts, b, "[G]");
    }
  }

  void check_memory(const Context& context) const {
    if (out.empty()) return;
    for (const Tensor* tensor : {&a, &b, &out, &bias, &groups}) require_data(*tensor);
    const std::array inputs{Footprint::of_data(a),
                            Footprint::of_scales(a),
                            Footprint::of_data(b),
                            Footprint::of_scales(b),
                            Footprint::of_data(bias),
                            Footprint::of_data(groups),
                            Footprint::of_static_scale(problem.a_scaling.static_scale, "a_scale")};
    Writes(out, context).require_apart_from(inputs);
  }
};

}  // namespace
}  // namespace ng::api

ng_status ng_gemm_workspace(const ng_gemm_args* args, int32_t device, size_t* bytes) {
  return ng::api::query_workspace<ng::api::GemmCall>(args, device, bytes, &ng::Backend::gemm_workspace);
}

ng_status ng_gemm_plans(const ng_gemm_args* args, int32_t device, const char** text) {
  return ng::api::query_plans<ng::api::GemmCall>(args, device, text, &ng::Backend::gemm_plans);
}

ng_status ng_gemm(const ng_gemm_args* args, const ng_context* context) {
  return ng::api::run<ng::api::GemmCall>(args, context, &ng::Backend::gemm);
}
