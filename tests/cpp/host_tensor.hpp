// A tensor in host memory for the tests: an ng_tensor that owns its data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include <gtest/gtest.h>

#include "narrowgauge.h"

namespace ng::test {

using Bytes = std::vector<uint8_t>;

// The format of a tensor and, if it has scales, their block.
struct Encoding {
  ng_format format = NG_E4M3;
  int64_t block_rows = 128, block_cols = 128;
  ng_format scale_format = NG_FLOAT32;
};

inline constexpr Encoding kPerBlock{NG_E4M3, 128, 128};
inline constexpr Encoding kPerGroup{NG_E4M3, 1, 128};
inline constexpr Encoding kPerRow{NG_E4M3, 1, NG_WHOLE_AXIS};
inline constexpr Encoding kPerTensor{NG_E4M3, NG_WHOLE_AXIS, NG_WHOLE_AXIS};
inline constexpr Encoding kInt4By128{NG_INT4, 1, 128};
inline constexpr Encoding kInt4By64{NG_INT4, 1, 64};
inline constexpr Encoding kInt4By32{NG_INT4, 1, 32, NG_BFLOAT16};
inline constexpr Encoding kMxfp4{NG_E2M1, 1, 32, NG_E8M0};
inline constexpr Encoding kNvfp4{NG_E2M1, 1, 16, NG_E4M3};
inline constexpr Encoding kMxfp8{NG_E4M3, 1, 32, NG_E8M0};
inline constexpr Encoding kMxfp8Squares{NG_E4M3, 32, 32, NG_E8M0};
inline constexpr Encoding kInt8PerRow{NG_INT8, 1, NG_WHOLE_AXIS};
inline constexpr Encoding kInt8By128{NG_INT8, 1, 128, NG_BFLOAT16};

// Whether K must be a multiple of block_cols.
constexpr bool has_whole_groups(const Encoding& encoding) {
  return (encoding.format != NG_E4M3 && encoding.format != NG_INT8) || encoding.block_cols == 32;
}

class HostTensor : public ng_tensor {
 public:
  // Contiguous zeros. A tensor of 8 bits or fewer gets scales of 1, which zero points leave unread.
  HostTensor(ng_format element_format, std::initializer_list<int64_t> lengths, int64_t block_rows = 128,
             int64_t block_cols = 128, ng_format scale_dtype = NG_FLOAT32);
  HostTensor(const Encoding& encoding, std::initializer_list<int64_t> lengths)
      : HostTensor(encoding.format, lengths, encoding.block_rows, encoding.block_cols,
                   encoding.scale_format) {}
  HostTensor(HostTensor&&) = default;
  HostTensor& operator=(HostTensor&&) = default;

  // Elements are numbered as they lie in memory, and are read and written without their scale.
  [[nodiscard]] int64_t count() const;
  [[nodiscard]] double get(int64_t index) const;
  void set(int64_t index, double value);
  void fill(double value);
  void fill_with(const std::function<double()>& next);
  void assign(std::initializer_list<double> values);
  [[nodiscard]] std::vector<double> values() const;

  // Values of about the given size, under uneven scales if there are any.
  void randomize(std::mt19937& random, double deviation);

  // Rounds `scales` to their dtype, and puts them where a call reads them.
  void store_scales();

  // Of the contiguous tensor, scale included.
  [[nodiscard]] double dequantized(int64_t group, int64_t row, int64_t col) const;
  [[nodiscard]] std::vector<double> row(int64_t group, int64_t index) const;

  Bytes bytes;
  std::vector<float> scales;
  Bytes narrow_scales;  // what `scale` points to, unless its dtype is FP32
};

inline void* shifted(void* pointer, int64_t bytes) { return static_cast<uint8_t*>(pointer) + bytes; }

ng_context cpu_context();

// Gives the call just the workspace it asks for, off a cache-line boundary, full of NaN and between guard
// bytes.
ng_status run_guarded(const std::function<ng_status(size_t* bytes)>& query,
                      const std::function<ng_status(const ng_context*)>& call);

template <class Args>
ng_status run_guarded(const Args& args, ng_status (*query)(const Args*, int32_t, size_t*),
                      ng_status (*call)(const Args*, const ng_context*)) {
  return run_guarded([&](size_t* bytes) { return query(&args, NG_CPU, bytes); },
                     [&](const ng_context* context) { return call(&args, context); });
}

std::vector<std::string> lines_of(const char* text);

testing::AssertionResult succeeded(ng_status status);
testing::AssertionResult refused(ng_status status, std::string_view message_part);

template <class Args>
std::vector<std::string> plans_of(const Args& args, ng_status (*query)(const Args*, int32_t, const char**)) {
  const char* text = "";
  EXPECT_TRUE(succeeded(query(&args, NG_CPU, &text)));
  return lines_of(text);
}

// A way to spoil a valid call, and part of the message that refuses it.
template <class Call>
struct Refusal {
  const char* message;
  void (*spoil)(Call&);
};

template <class Call>
void expect_refusals(std::initializer_list<Refusal<Call>> refusals) {
  for (const Refusal<Call>& refusal : refusals) {
    Call call;
    refusal.spoil(call);
    const Bytes before = call.out.bytes;
    EXPECT_TRUE(refused(call.run(), refusal.message));
    EXPECT_EQ(call.out.bytes, before) << refusal.message;
  }
}

}  // namespace ng::test
