// The row operations on the CPU: what only a C caller can pass. tests/python/test_rows.py has the rest.
#include "host_tensor.hpp"

namespace ng::test {
namespace {

using Values = std::vector<double>;

struct Sort {
  Sort() { ids.assign({1, 1, 0, -1, 1, 0}); }

  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_sort_pairs_workspace, ng_sort_pairs); }

  HostTensor ids{NG_INT32, {3, 2}}, out{NG_INT32, {3, 2}};
  ng_sort_pairs_args args{.size = sizeof(ng_sort_pairs_args), .ids = &ids, .rows = &out, .buckets = 2};
};

TEST(Rows, RepeatsGetTheRowThatTheirSettingNames) {
  const auto rows_with = [](ng_repeats repeats) {
    Sort sort;
    sort.args.repeats = repeats;
    EXPECT_TRUE(succeeded(sort.run()));
    return sort.out.values();
  };
  EXPECT_EQ(rows_with(NG_SEPARATE_ROW), (Values{2, 3, 0, -1, 4, 1}));
  EXPECT_EQ(rows_with(NG_SHARED_ROW), (Values{2, 2, 0, -1, 3, 1}));
  EXPECT_EQ(rows_with(NG_NO_ROW), (Values{2, -1, 0, -1, 3, 1}));
}

TEST(Rows, BadArgumentsAreRefused) {
  expect_refusals<Sort>({{"repeats is 3", [](Sort& sort) { sort.args.repeats = 3; }},
                         {"buckets is 0", [](Sort& sort) { sort.args.buckets = 0; }},
                         {"rows is NULL", [](Sort& sort) { sort.args.rows = nullptr; }},
                         {"ids.data is NULL", [](Sort& sort) { sort.ids.data = nullptr; }}});
}

TEST(Rows, ScatterTakesE4m3WithoutScalesAndNegativeStrides) {
  HostTensor x(NG_E4M3, {1, 3});
  HostTensor rows(NG_INT64, {1, 1});
  HostTensor out(NG_E4M3, {2, 3});
  x.assign({1, 2, 3});
  rows.assign({1});
  ng_tensor backwards = x;
  backwards.data = shifted(x.data, 2);
  backwards.strides[1] = -1;
  backwards.scale = nullptr;
  backwards.block[0] = backwards.block[1] = 0;
  const ng_scatter_rows_args args{.size = sizeof args, .x = &backwards, .rows = &rows, .out = &out};
  const ng_context context = cpu_context();
  ASSERT_TRUE(succeeded(ng_scatter_rows(&args, &context)));
  EXPECT_EQ(out.values(), (Values{0, 0, 0, 3, 2, 1}));
}

}  // namespace
}  // namespace ng::test
