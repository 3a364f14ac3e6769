// ng_act_and_mul on the CPU.
#include <cmath>

#include "host_tensor.hpp"
#include "model.hpp"

namespace ng::test {
namespace {

struct Activation {
  explicit Activation(ng_format format = NG_FLOAT32, int64_t rows = 2, int64_t width = 2)
      : gate_up(format, {2, rows, 2 * width}), out(format, {2, rows, width}) {
    out.fill(7);
  }

  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_act_and_mul_workspace, ng_act_and_mul); }

  HostTensor gate_up, out;
  ng_act_and_mul_args args{.size = sizeof(ng_act_and_mul_args), .gate_up = &gate_up, .out = &out};
};

TEST(ActAndMul, MatchesFloat64) {
  constexpr int64_t kWidth = 2051;
  std::mt19937 random(0);
  for (const auto& [format, rounding] :
       {std::pair{NG_FLOAT32, 0.0}, {NG_BFLOAT16, 0x1p-8}, {NG_FLOAT16, 0x1p-11}}) {
    Activation call(format, 3, kWidth);
    call.gate_up.randomize(random, 1);
    for (const int32_t activation : {NG_SILU, NG_GELU, NG_GELU_TANH}) {
      for (const float limit : {0.0F, 0.75F}) {
        call.args.activation = activation;
        call.args.limit = limit;
        ASSERT_TRUE(succeeded(call.run()));
        for (int64_t i = 0; i < call.out.count(); ++i) {
          const int64_t gate = i + i / kWidth * kWidth;
          const double exact =
              gated(activation, limit, call.gate_up.get(gate), call.gate_up.get(gate + kWidth));
          ASSERT_NEAR(call.out.get(i), exact, (rounding + 1e-6) * std::abs(exact) + 1e-7);
        }
      }
    }
  }
}

TEST(ActAndMul, QuantisesItsFloat32ResultAsQuantizeDoes) {
  std::mt19937 random(1);
  for (const auto& [rows, width] : {std::pair{130, 131}, {2, 2051}}) {
    Activation narrow(NG_BFLOAT16, rows, width);
    Activation wide(NG_FLOAT32, rows, width);
    narrow.gate_up.randomize(random, 1);
    for (int64_t i = 0; i < wide.gate_up.count(); ++i) wide.gate_up.set(i, narrow.gate_up.get(i));
    ASSERT_TRUE(succeeded(wide.run()));
    for (const Encoding& encoding : {kPerGroup, kPerRow, kPerBlock, kPerTensor}) {
      for (const int32_t pow2 : {0, 1}) {
        const HostTensor expected(encoding, {2, rows, width});
        const ng_quantize_args args{.size = sizeof(args), .x = &wide.out, .out = &expected, .pow2 = pow2};
        ASSERT_TRUE(succeeded(run_guarded(args, ng_quantize_workspace, ng_quantize)));
        narrow.out = HostTensor(encoding, {2, rows, width});
        narrow.args.pow2 = pow2;
        ASSERT_TRUE(succeeded(narrow.run()));
        EXPECT_EQ(narrow.out.bytes, expected.bytes);
        EXPECT_EQ(narrow.out.scales, expected.scales);
      }
    }
  }
}

TEST(ActAndMul, RowsPastACountAreNeitherReadNorWritten) {
  HostTensor counts(NG_INT32, {2});
  counts.assign({1, -1});
  Activation call(NG_FLOAT32, 2, 1);
  call.args.counts = &counts;
  call.gate_up.assign({32, 28, NAN, NAN, NAN, NAN, NAN, NAN});
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_EQ(call.out.values(), (std::vector<double>{896, 7, 7, 7}));
  call.out = HostTensor(kPerTensor, {2, 2, 1});
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_EQ(call.out.values(), (std::vector<double>{448, 0, 0, 0}));
  EXPECT_EQ(call.out.scales, (std::vector<float>{2, 0x1p-126F}));
}

TEST(ActAndMul, TheLimitKeepsANan) {
  Activation call(NG_FLOAT32, 1, 1);
  call.gate_up.assign({NAN, 1, 1, NAN});
  call.args.limit = 0.5F;
  ASSERT_TRUE(succeeded(call.run()));
  EXPECT_TRUE(std::isnan(call.out.get(0)) && std::isnan(call.out.get(1)));
}

TEST(ActAndMul, EmptyTensorsAreANoOp) {
  EXPECT_TRUE(succeeded(Activation(NG_FLOAT32, 0, 8).run()));
  EXPECT_TRUE(succeeded(Activation(NG_FLOAT32, 8, 0).run()));
}

TEST(ActAndMul, RefusalsSayWhyAndWriteNothing) {
  expect_refusals<Activation>({
      {"gate_up has 3 columns", [](auto& c) { c.gate_up.shape[2] = 3; }},
      {"gate_up has dtype e4m3", [](auto& c) { c.gate_up.format = NG_E4M3; }},
      {"out has dtype float16; it must be float32 or e4m3", [](auto& c) { c.out.format = NG_FLOAT16; }},
      {"out has shape [2, 2, 1]; it must be [G, R, I] = [2, 2, 2]", [](auto& c) { c.out.shape[2] = 1; }},
      {"the last stride of gate_up is 2", [](auto& c) { c.gate_up.strides[2] = 2; }},
      {"pow2 is set and out has dtype float32", [](auto& c) { c.args.pow2 = 1; }},
      {"activation is -1", [](auto& c) { c.args.activation = -1; }},
      {"limit is -1", [](auto& c) { c.args.limit = -1; }},
      {"out overlaps gate_up", [](auto& c) { c.out.data = c.gate_up.data; }},
  });
}

}  // namespace
}  // namespace ng::test
