#include "cuda/runtime/tensor_map.hpp"

#include <array>

#include "cuda/runtime/driver.hpp"

namespace ng::gpu {
namespace {

struct Axis {
  int64_t length, stride;
  int box, step = 1;
};

template <size_t kOuterAxes>
CUtensorMap encode(const View& view, const std::array<Axis, kOuterAxes>& outer_axes, int fetch = 256) {
  static const auto encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto box_bytes = static_cast<cuuint32_t>(std::min<int64_t>(bytes_of(view.dtype, 128), 128));
  std::array<cuuint64_t, kOuterAxes + 1> shape{static_cast<cuuint64_t>(bytes_of(view.dtype, view.cols))};
  std::array<cuuint64_t, kOuterAxes> strides{};
  std::array<cuuint32_t, kOuterAxes + 1> box{box_bytes};
  std::array<cuuint32_t, kOuterAxes + 1> steps{1};
  for (size_t i = 0; i < kOuterAxes; ++i) {
    shape[i + 1] = static_cast<cuuint64_t>(outer_axes[i].length);
    strides[i] = static_cast<cuuint64_t>(bytes_of(view.dtype, outer_axes[i].stride));
    // A view gives such an axis stride 0, while the driver's rule is that a stride spans the axis before.
    if (shape[i + 1] == 1) strides[i] = i == 0 ? round_up(shape[0], 16) : strides[i - 1] * shape[i];
    box[i + 1] = static_cast<cuuint32_t>(outer_axes[i].box * outer_axes[i].step);
    steps[i + 1] = static_cast<cuuint32_t>(outer_axes[i].step);
  }
  CUtensorMap map;
  const CUresult result =
      encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kOuterAxes + 1, view.data, shape.data(), strides.data(),
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
              box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
              fetch == 64    ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B
              : fetch == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                             : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "TMA cannot address a tensor with a row stride of ", view.row_stride,
          " and a group stride of ", view.group_stride, " (driver error ", result, ")");
  return map;
}

}  // namespace

CUtensorMap tensor_map(const View& view, int box_rows, int fetch, int row_step) {
  return encode<2>(
      view, {{{view.rows, view.row_stride, box_rows, row_step}, {view.groups, view.group_stride, 1}}}, fetch);
}

CUtensorMap gate_up_tensor_map(const Experts& experts, int box_rows) {
  const View& gate_up = experts.gate_up;
  return encode<3>(gate_up, {{{experts.intermediate(), experts.channel_step() * gate_up.row_stride, box_rows},
                              {experts.activation.gated ? 2 : 1, experts.up_offset() * gate_up.row_stride, 2},
                              {gate_up.groups, gate_up.group_stride, 1}}});
}

}  // namespace ng::gpu
