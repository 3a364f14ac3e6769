// How every kernel is told of a GEMM, whether it stands alone or is half of a layer.
#pragma once

#include <utility>

#include "cuda/parts/gate.hpp"
#include "cuda/parts/scale_table.hpp"

namespace ng::gpu {

// Rows that a tile can gather. e4m3 ones are whole groups, padded with zeros.
struct GroupRows {
  uint8_t* data = nullptr;
  int row_bytes = 0;
  ScaleTable scales;

  GroupRows() = default;
  explicit GroupRows(const View& view)
      : data(static_cast<uint8_t*>(view.data)),
        row_bytes(static_cast<int>(bytes_of(view.dtype, view.row_stride))),
        scales(view) {}

  // In the workspace, where each group has one.
  [[nodiscard]] NG_HOST_DEVICE float& scale(int row, int group) const {
    return static_cast<float*>(scales.data)[row * scales.row_stride + group];
  }
};

// What follows the last K tile: the late scales, the bias, and in a gated GEMM the activation and its
// quantiser.
struct Epilogue {
  int channels = 0;  // I, in the first GEMM of a layer: it is gated, even if its gates stand in for up
  int channel_step = 1, up_offset = 0;  // see Experts
  // Scales that do not vary along K may wait until now. The main loop then promotes with ones.
  bool late_token_scales = false, late_weight_scales = false;
  Gate gate;
  StaticScale hidden_scale;
  GroupRows hidden;  // where the activations go
  const void* bias = nullptr;
  int64_t bias_stride = 0, bias_group_stride = 0;
  ng_format bias_dtype = NG_FLOAT32;

  [[nodiscard]] NG_HOST_DEVICE bool gated() const { return channels != 0; }
  // The first row of a tile's high half that belongs to the next block of 128 x 128.
  [[nodiscard]] NG_HOST_DEVICE int block_end() const {
    return kScaleBlock - (channel_step == 1 ? up_offset % kScaleBlock : 0);
  }
};

struct Gemm {
  int n = 0, k = 0;  // of a group's weights
  Epilogue epilogue;
  ScaleTable weight_scales, token_scales;

  // Only weight-only kernels read these.
  int group_shift = 0;              // log2 of the K that a scale covers, unless that is all
  ScaleTable zeros, global_scales;  // without data where there are none

  Gemm() = default;
  Gemm(const View& tokens, const Weights& weights, const View& bias = {})
      : n(static_cast<int>(weights.rows)),
        k(static_cast<int>(weights.cols)),
        weight_scales(weights),
        token_scales(tokens),
        group_shift(std::countr_zero(static_cast<unsigned>(group_k_of(weights.format)))),
        zeros(table_of(weights, weights.zeros)),
        global_scales(table_of(weights, weights.global_scales)) {
    epilogue.bias = bias.present() ? bias.data : nullptr;
    epilogue.bias_stride = bias.col_stride;
    epilogue.bias_group_stride = bias.row_stride;
    epilogue.bias_dtype = bias.dtype;
  }

  // For Hopper's weight-only loop, which applies the global scales late: FP8's that do not vary along K
  // become those.
  void set_late_scales_apart(const Weights& weights) {
    if (weights.has_late_scales()) global_scales = std::exchange(weight_scales, {});
    epilogue.late_weight_scales = global_scales.data != nullptr;
  }

  // Makes it the first GEMM of a layer.
  void gate(const Experts& experts, const View& hidden) {
    epilogue.channels = experts.intermediate();
    epilogue.channel_step = experts.channel_step();
    epilogue.up_offset = experts.up_offset();
    epilogue.gate = Gate(experts.activation);
    epilogue.hidden_scale = experts.hidden_scale;
    epilogue.hidden = GroupRows(hidden);
  }
};

}  // namespace ng::gpu
