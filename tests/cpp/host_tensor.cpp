#include "host_tensor.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "core/problem.hpp"
#include "cpu/numbers.hpp"

namespace ng::test {

HostTensor::HostTensor(ng_format element_format, std::initializer_list<int64_t> lengths, int64_t block_rows,
                       int64_t block_cols, ng_format scale_dtype)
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
  bytes.resize(bytes_of(element_format, elements));
  data = bytes.data();
  if (format == NG_E4M3 || format == NG_INT4 || format == NG_E2M1 || format == NG_INT8) {
    scales.assign(blocks, 1.0F);
    scale = scales.data();
    block[0] = block_rows;
    block[1] = block_cols;
    if (scale_dtype == NG_FLOAT32) return;
    scale_format = scale_dtype;
    narrow_scales.resize(bytes_of(scale_dtype, blocks));
    scale = reinterpret_cast<float*>(narrow_scales.data());
    store_scales();
  }
}

void HostTensor::store_scales() {
  if (narrow_scales.empty()) return;
  cpu::with_codec(static_cast<ng_format>(scale_format), [&]<class Codec>(Codec) {
    auto* codes = reinterpret_cast<typename Codec::Code*>(narrow_scales.data());
    for (size_t i = 0; i < scales.size(); ++i) {
      codes[i] = Codec::encode(scales[i]);
      scales[i] = Codec::decode(codes[i]);
    }
  });
}

int64_t HostTensor::count() const {
  return 2 * std::ssize(bytes) / bytes_of(static_cast<ng_format>(format), 2);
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
    case NG_INT4: {
      const int nibble = (bytes[index / 2] >> (index % 2 * 4)) & 15;
      return nibble < 8 ? nibble : nibble - 16;
    }
    case NG_E2M1:
      return cpu::from_e2m1(bytes[index / 2] >> (index % 2 * 4));
    case NG_INT8:
      return static_cast<int8_t>(bytes[index]);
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
    case NG_INT4:
    case NG_E2M1: {
      const int nibble = format == NG_E2M1
                             ? cpu::to_e2m1(single)
                             : static_cast<int>(std::clamp(std::nearbyint(value), -8.0, 7.0)) & 15;
      uint8_t& byte = bytes[index / 2];
      byte = index % 2 == 0 ? (byte & 0xF0) | nibble : (byte & 0x0F) | (nibble << 4);
      break;
    }
    case NG_INT8:
      bytes[index] = static_cast<int8_t>(std::clamp(std::nearbyint(value), -128.0, 127.0));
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

void HostTensor::randomize(std::mt19937& random, double deviation) {
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> factor(0.5, 2.0);
  const double spread = format == NG_E4M3 ? 100 : format == NG_INT4 ? 4 : format == NG_E2M1 ? 2 : deviation;
  fill_with([&] { return spread * normal(random); });
  for (float& value : scales) value = static_cast<float>(factor(random) * deviation / spread);
  store_scales();
}

double HostTensor::dequantized(int64_t group, int64_t row, int64_t col) const {
  const double value = get(group * strides[0] + row * strides[rank - 2] + col);
  if (scales.empty()) return value;
  const int64_t block_row = block[0] == NG_WHOLE_AXIS ? 0 : row / block[0];
  const int64_t block_col = block[1] == NG_WHOLE_AXIS ? 0 : col / block[1];
  return value * scales[group * scale_strides[0] + block_row * scale_strides[rank - 2] + block_col];
}

std::vector<double> HostTensor::row(int64_t group, int64_t index) const {
  std::vector<double> result(shape[rank - 1]);
  for (int64_t col = 0; col < std::ssize(result); ++col) result[col] = dequantized(group, index, col);
  return result;
}

ng_context cpu_context() { return {.size = sizeof(ng_context), .device = NG_CPU}; }

ng_status run_guarded(const std::function<ng_status(size_t* bytes)>& query,
                      const std::function<ng_status(const ng_context*)>& call) {
  constexpr size_t kGuard = 256;
  constexpr uint8_t kPoison = 0xFF;
  ng_context context = cpu_context();
  const ng_status answer = query(&context.workspace_bytes);
  Bytes memory(context.workspace_bytes + 3 * kGuard, kPoison);
  uint8_t* workspace = memory.data() + kGuard + (16 - reinterpret_cast<uintptr_t>(memory.data())) % 64;
  context.workspace = workspace;

  const ng_status status = call(&context);
  EXPECT_TRUE(answer == NG_OK || answer == status) << "the query refused what the call did not";
  if (status == NG_OK) std::fill_n(workspace, context.workspace_bytes, kPoison);
  EXPECT_EQ(std::count(memory.begin(), memory.end(), kPoison), std::ssize(memory)) << "stray write";
  return status;
}

std::vector<std::string> lines_of(const char* text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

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
