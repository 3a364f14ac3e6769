// ng_route on the CPU.
#include <cmath>

#include "host_tensor.hpp"

namespace ng::test {
namespace {

using Values = std::vector<double>;

struct Router {
  Router(std::initializer_list<double> one_token, int64_t top_k)
      : logits(NG_FLOAT32, {1, std::ssize(one_token)}),
        weights(NG_FLOAT32, {1, top_k}),
        ids(NG_INT32, {1, top_k}) {
    logits.assign(one_token);
  }

  [[nodiscard]] ng_status run() const {
    const ng_context context = cpu_context();
    return ng_route(&args, &context);
  }

  [[nodiscard]] Values choose() const {
    EXPECT_TRUE(succeeded(run()));
    return ids.values();
  }

  HostTensor logits, weights, ids;
  ng_route_args args{.size = sizeof(ng_route_args), .logits = &logits, .weights = &weights, .ids = &ids};
};

TEST(Route, SoftmaxWeightsAreRenormalizedAndScaledOnRequest) {
  Router router({std::log(1), std::log(4), std::log(2), std::log(3)}, 2);
  EXPECT_EQ(router.choose(), (Values{1, 3}));
  EXPECT_NEAR(router.weights.get(0), 0.4, 1e-6);
  const float scale = 7;
  router.args.renormalize = 1;
  router.args.scale = &scale;
  ASSERT_TRUE(succeeded(router.run()));
  EXPECT_NEAR(router.weights.get(0), 4, 1e-5);
  EXPECT_NEAR(router.weights.get(1), 3, 1e-5);
}

TEST(Route, TiesGoToTheLowestId) { EXPECT_EQ(Router({-1, -0.0, 0.0, -0.0}, 3).choose(), (Values{1, 2, 3})); }

TEST(Route, UnderflowMakesNoTies) { EXPECT_EQ(Router({-900, -500, 0}, 3).choose(), (Values{2, 1, 0})); }

TEST(Route, NanRanksLowestAndIdsStayDistinct) {
  EXPECT_EQ(Router({NAN, -INFINITY, -NAN, 1}, 4).choose(), (Values{3, 1, 0, 2}));
  Router router({NAN, NAN, NAN, NAN, NAN, NAN}, 3);
  EXPECT_EQ(router.choose(), (Values{0, 1, 2}));
  router.args.groups = 3;
  router.args.top_groups = 2;
  EXPECT_EQ(router.choose(), (Values{0, 1, 2}));
}

TEST(Route, BiasSteersTheChoiceButNotTheWeight) {
  Router router({2, 0, 1}, 1);
  HostTensor bias(NG_BFLOAT16, {3});
  bias.assign({0, 1, 0});
  router.args.bias = &bias;
  router.args.scoring = NG_SIGMOID;
  EXPECT_EQ(router.choose(), Values{1});
  EXPECT_EQ(router.weights.get(0), 0.5);
}

TEST(Route, GroupsRankByTheirTwoBestExperts) {
  Router router({9, -9, -9, 1, -9, 2, 0.5, 0.5, 0.5}, 2);
  router.args.scoring = NG_SIGMOID;
  router.args.groups = 3;
  EXPECT_EQ(router.choose(), (Values{5, 3}));
  router.args.groups = 9;
  router.args.top_groups = 2;
  EXPECT_EQ(router.choose(), (Values{0, 5}));
}

TEST(Route, RefusalsSayWhyAndWriteNothing) {
  const auto expect_refused = [](const char* message, void (*spoil)(Router&)) {
    Router router({1, 2, 3, 4}, 2);
    spoil(router);
    EXPECT_TRUE(refused(router.run(), message));
    EXPECT_EQ(router.ids.bytes, Bytes(8)) << message;
    EXPECT_EQ(router.weights.bytes, Bytes(8)) << message;
  };
  expect_refused("logits has 1025 experts", [](Router& r) { r.logits.shape[1] = 1025; });
  expect_refused("top_k is 5; it must not exceed the 4 experts", [](Router& r) { r.ids.shape[1] = 5; });
  expect_refused("weights has shape [1, 1]", [](Router& r) { r.weights.shape[1] = 1; });
  expect_refused("ids has dtype int64", [](Router& r) { r.ids.format = NG_INT64; });
  expect_refused("scoring is 3", [](Router& r) { r.args.scoring = 3; });
  expect_refused("groups is 3", [](Router& r) { r.args.groups = 3; });
  expect_refused("groups is -2", [](Router& r) { r.args.groups = -2; });
  expect_refused("top_groups is 2", [](Router& r) { r.args.top_groups = 2; });
  expect_refused("top_k is 2; it must not exceed the 1 experts", [](Router& r) { r.args.groups = 4; });
  expect_refused("weights overlaps logits", [](Router& r) { r.weights.data = r.logits.data; });
  expect_refused("weights overlaps ids", [](Router& r) { r.weights.data = r.ids.data; });
}

}  // namespace
}  // namespace ng::test
