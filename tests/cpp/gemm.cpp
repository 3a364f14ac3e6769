#include "gemm.hpp"

#include <cmath>

namespace ng::test {
namespace {

HostTensor matrices(const Encoding& encoding, bool stacked, int64_t groups, int64_t rows, int64_t cols) {
  return stacked ? HostTensor(encoding, {groups, rows, cols}) : HostTensor(encoding, {rows, cols});
}

int64_t entries_of(const GemmShape& sizes) {
  if (sizes.grouping == Grouping::kBands) return ceil_div(sizes.m, 128);
  return sizes.grouping == Grouping::kOffsets ? sizes.groups + 1 : sizes.groups;
}

}  // namespace

Gemm::Gemm(const GemmShape& sizes)
    : shape(sizes),
      a(matrices(sizes.a, sizes.grouping == Grouping::kCounts, sizes.groups, sizes.m, sizes.k)),
      b(matrices(sizes.b, sizes.grouping != Grouping::kNone, sizes.groups, sizes.n, sizes.k)),
      groups(NG_INT32, {entries_of(sizes)}),
      out(matrices({sizes.out}, sizes.grouping == Grouping::kCounts, sizes.groups, sizes.m, sizes.n)),
      args{.size = sizeof(ng_gemm_args),
           .a = &a,
           .b = &b,
           .offsets = sizes.grouping == Grouping::kOffsets ? &groups : nullptr,
           .counts = sizes.grouping == Grouping::kCounts ? &groups : nullptr,
           .band_groups = sizes.grouping == Grouping::kBands ? &groups : nullptr,
           .out = &out,
           .options = &options} {
  a.fill(1);
  b.fill(1);
  out.fill(NAN);
  if (sizes.grouping != Grouping::kBands) groups.fill(static_cast<double>(sizes.m));
  if (sizes.grouping == Grouping::kOffsets) groups.set(0, 0);
}

void Gemm::randomize(unsigned seed) {
  std::mt19937 random(seed);
  a.randomize(random, 1);
  b.randomize(random, 1 / std::sqrt(shape.k));
}

}  // namespace ng::test
