#include "cuda/runtime/tensor_map.hpp"

#include <array>

#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

// Looked up at run time, so that the library loads on machines without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
        "look up cuTensorMapEncodeTiled");
  if (function == nullptr) fail(NG_UNSUPPORTED_DEVICE, "the CUDA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap weight_tensor_map(const View& weights) {
  static const auto encode = find_encoder();
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array shape{size(weights.cols), size(weights.rows), size(weights.groups)};
  const std::array strides{size(weights.row_stride), size(weights.group_stride)};
  const std::array<cuuint32_t, 3> box{kScaleBlock, kScaleBlock, 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map;
  // Memory serves scattered 128-byte rows 5% slower than 256-byte ones, so L2 fetches the next block of K too.
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, weights.data, shape.data(), strides.data(),
                                 box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "TMA cannot address weights with a row stride of ", weights.row_stride,
          " and an expert stride of ", weights.group_stride, " bytes (driver error ", result, ")");
  return map;
}

}  // namespace ng::gpu
