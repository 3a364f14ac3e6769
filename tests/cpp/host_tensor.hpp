// A tensor in host memory for the tests: an ng_tensor that owns its data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <gtest/gtest.h>

#include "narrowgauge.h"

namespace ng::test {

using Bytes = std::vector<uint8_t>;

class HostTensor : public ng_tensor {
 public:
  // Contiguous zeros. An e4m3 tensor gets scales of 1.
  HostTensor(ng_format element_format, std::initializer_list<int64_t> lengths, int64_t block_rows = 128,
             int64_t block_cols = 128);
  HostTensor(HostTensor&&) = default;
  HostTensor& operator=(HostTensor&&) = default;

  // Elements are numbered as they lie in memory; e4m3 ones are read and written without their scale.
  [[nodiscard]] int64_t count() const;
  [[nodiscard]] double get(int64_t index) const;
  void set(int64_t index, double value);
  void fill(double value);
  void fill_with(const std::function<double()>& next);
  void assign(std::initializer_list<double> values);
  [[nodiscard]] std::vector<double> values() const;

  // Of the contiguous tensor, scale included.
  [[nodiscard]] double dequantized(int64_t group, int64_t row, int64_t col) const;

  Bytes bytes;
  std::vector<float> scales;
};

ng_context cpu_context();

testing::AssertionResult succeeded(ng_status status);
testing::AssertionResult refused(ng_status status, std::string_view message_part);

}  // namespace ng::test
