#include "cuda/runtime/tensor_map.hpp"

#include <array>

#include "cuda/runtime/driver.hpp"

namespace ng::gpu {
namespace {

struct Axis {
  int64_t length, stride;
  int box;
};

template <size_t kOuterAxes>
CUtensorMap encode(const View& weights, const std::array<Axis, kOuterAxes>& outer_axes) {
  static const auto encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, kOuterAxes + 1> shape{static_cast<cuuint64_t>(weights.cols)};
  std::array<cuuint64_t, kOuterAxes> strides{};
  std::array<cuuint32_t, kOuterAxes + 1> box{kScaleBlock};
  std::array<cuuint32_t, kOuterAxes + 1> steps{};
  steps.fill(1);
  for (size_t i = 0; i < kOuterAxes; ++i) {
    shape[i + 1] = static_cast<cuuint64_t>(outer_axes[i].length);
    strides[i] = static_cast<cuuint64_t>(outer_axes[i].stride);
    box[i + 1] = static_cast<cuuint32_t>(outer_axes[i].box);
  }
  CUtensorMap map;
  // Memory serves scattered 128-byte rows 5% slower than 256-byte ones, so L2 fetches two blocks of K.
  const CUresult result =
      encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kOuterAxes + 1, weights.data, shape.data(), strides.data(),
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "TMA cannot address weights with a row stride of ", weights.row_stride,
          " and an expert stride of ", weights.group_stride, " bytes (driver error ", result, ")");
  return map;
}

}  // namespace

CUtensorMap weight_tensor_map(const View& weights, int box_rows) {
  return encode<2>(
      weights, {{{weights.rows, weights.row_stride, box_rows}, {weights.groups, weights.group_stride, 1}}});
}

CUtensorMap gate_up_tensor_map(const View& gate_up, int box_rows) {
  const int64_t channels = gate_up.rows / 2;
  return encode<3>(gate_up, {{{channels, gate_up.row_stride, box_rows},
                              {2, channels * gate_up.row_stride, 2},
                              {gate_up.groups, gate_up.group_stride, 1}}});
}

}  // namespace ng::gpu
