#include "host_tensor.hpp"

#include "core/problem.hpp"
#include "cpu/numbers.hpp"

namespace ng::test {

HostTensor::HostTensor(ng_format element_format, std::initializer_list<int64_t> lengths, int64_t block_rows,
                       int64_t block_cols)
    : ng_tensor{
          .size = sizeof(ng_tensor), .format = element_format, .rank = static_cast<int32_t>(lengths.size())} {
  int64_t elements = 1;
  int64_t blocks = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    shape[axis] = lengths.begin()[axis];
    strides[axis] = elements;
    scale_strides[axis] = blocks;
    const int64_t side = axis == rank - 1 ? block_cols : axis == rank - 2 ? block_rows : 1;
    elements *= shape[axis];
    blocks *= side == NG_WHOLE_AXIS ? 1 : ceil_div(shape[axis], side);
  }
  bytes.resize(elements * element_bytes(element_format));
  data = bytes.data();
  if (format == NG_E4M3) {
    scales.assign(blocks, 1.0F);
    scale = scales.data();
    block[0] = block_rows;
    block[1] = block_cols;
  }
}

int64_t HostTensor::count() const {
  return static_cast<int64_t>(bytes.size()) / element_bytes(static_cast<ng_format>(format));
}

double HostTensor::get(int64_t index) const {
  switch (format) {
    case NG_FLOAT32:
      return static_cast<const float*>(data)[index];
    case NG_BFLOAT16:
      return cpu::from_bfloat16(static_cast<const uint16_t*>(data)[index]);
    case NG_FLOAT16:
      return cpu::from_float16(static_cast<const uint16_t*>(data)[index]);
    case NG_E4M3:
      return cpu::from_e4m3(bytes[index]);
    case NG_INT32:
      return static_cast<const int32_t*>(data)[index];
    default:
      return static_cast<double>(static_cast<const int64_t*>(data)[index]);
  }
}

void HostTensor::set(int64_t index, double value) {
  const auto single = static_cast<float>(value);
  switch (format) {
    case NG_FLOAT32:
      static_cast<float*>(data)[index] = single;
      break;
    case NG_BFLOAT16:
      static_cast<uint16_t*>(data)[index] = cpu::to_bfloat16(single);
      break;
    case NG_FLOAT16:
      static_cast<uint16_t*>(data)[index] = cpu::to_float16(single);
      break;
    case NG_E4M3:
      bytes[index] = cpu::to_e4m3(single);
      break;
    case NG_INT32:
      static_cast<int32_t*>(data)[index] = static_cast<int32_t>(value);
      break;
    default:
      static_cast<int64_t*>(data)[index] = static_cast<int64_t>(value);
  }
}

void HostTensor::fill(double value) {
  fill_with([value] { return value; });
}

void HostTensor::fill_with(const std::function<double()>& next) {
  for (int64_t index = 0, end = count(); index < end; ++index) set(index, next());
}

void HostTensor::assign(std::initializer_list<double> values) {
  ASSERT_EQ(std::ssize(values), count());
  int64_t index = 0;
  for (const double value : values) set(index++, value);
}

std::vector<double> HostTensor::values() const {
  std::vector<double> result(count());
  for (int64_t index = 0; index < std::ssize(result); ++index) result[index] = get(index);
  return result;
}

double HostTensor::dequantized(int64_t group, int64_t row, int64_t col) const {
  const double value = get(group * strides[0] + row * strides[rank - 2] + col);
  if (format != NG_E4M3) return value;
  const int64_t block_row = block[0] == NG_WHOLE_AXIS ? 0 : row / block[0];
  const int64_t block_col = block[1] == NG_WHOLE_AXIS ? 0 : col / block[1];
  return value * scales[group * scale_strides[0] + block_row * scale_strides[rank - 2] + block_col];
}

ng_context cpu_context() { return {.size = sizeof(ng_context), .device = NG_CPU}; }

testing::AssertionResult succeeded(ng_status status) {
  if (status == NG_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << ng_last_error();
}

testing::AssertionResult refused(ng_status status, std::string_view message_part) {
  if (status == NG_OK) return testing::AssertionFailure() << "accepted; expected \"" << message_part << '"';
  if (status == NG_INVALID_ARGUMENT &&
      std::string_view(ng_last_error()).find(message_part) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << ng_last_error() << "; expected \""
                                     << message_part << '"';
}

}  // namespace ng::test
