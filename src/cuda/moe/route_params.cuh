// What the route kernels are told. In decode they are all latency, and each line of parameters is a miss, so
// this holds no more than they read.
#pragma once

#include "core/routing.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/tiles.hpp"

namespace ng::gpu::route {

// How a kernel scores an expert.
enum class Scoring {
  kLogit,  // a plain softmax that is renormalised: its total cancels, so only the chosen need exponentials
  kSoftmax,
  kSigmoid,
  kSqrtSoftplus,
};

// A tensor, which may be absent, with its strides in bytes.
struct Table {
  uint8_t* data;
  int64_t row_bytes, col_bytes;
  ng_format dtype;

  static Table of(const View& view) {
    const int64_t size = bytes_of(view.dtype, 1);
    return {view.present() ? static_cast<uint8_t*>(view.data) : nullptr, view.row_stride * size,
            view.col_stride * size, view.dtype};
  }

  __device__ __forceinline__ bool present() const { return data != nullptr; }
  __device__ __forceinline__ uint8_t* at(int64_t row, int64_t col) const {
    return data + row * row_bytes + col * col_bytes;
  }
};

struct RouteParams {
  int64_t tokens, part_bytes;  // from one part of the logits to the next
  int experts, top_k, parts, gate_parts;
  Table logits, logit_bias, bias;
  Table weights, ids;
  float scale;
  bool renormalize, ranks_logits, by_group_best;
  int groups, top_groups;
  Divisor group_size;

  // Of a block, as in LayerRouting.
  float* layer_weights;
  int32_t* layer_ids;
  int local_experts, shared_id;
  Table expert_map, gate_logits, padding;
  int64_t gate_part_bytes;
};

// An element as it is stored in its parts, or 0. Nothing waits for it until its value is asked for, and
// nothing branches.
template <int kParts = 1>
class Stored {
 public:
  __device__ __forceinline__ Stored(const Table& table, int64_t row, int col, bool wanted, int parts = 1,
                                    int64_t part_bytes = 0)
      : dtype_(table.dtype) {
    const uint8_t* from = table.at(row, col);
    wanted &= table.present();
    ptx::ld_global_if<2>(wanted & (dtype_ != NG_FLOAT32), narrow_, from);
#pragma unroll
    for (int part = 0; part < kParts; ++part, from += part_bytes)
      ptx::ld_global_if<4>(wanted & (dtype_ == NG_FLOAT32) & (part < parts), bits_[part], from);
  }

  __device__ __forceinline__ float value() const {
    const float half = __low2float(reinterpret_cast<const __half2&>(narrow_));
    float sum = dtype_ == NG_FLOAT16 ? half : __uint_as_float(narrow_ << 16 | bits_[0]);
#pragma unroll
    for (int part = 1; part < kParts; ++part) sum += __uint_as_float(bits_[part]);
    return sum;
  }

 private:
  ng_format dtype_;
  uint32_t narrow_ = 0, bits_[kParts] = {};  // apart, or one load would wait for the other
};

// A block's own number for an expert, loaded in the same way.
class LocalId {
 public:
  __device__ __forceinline__ LocalId(const RouteParams& params, int expert, bool wanted) : low_(expert) {
    const Table& map = params.expert_map;
    ptx::ld_global_if<4>(wanted & map.present(), low_, map.at(0, expert));
    ptx::ld_global_if<4>(wanted & map.present() & (map.dtype == NG_INT64), high_, map.at(0, expert) + 4);
  }

  // Or -1.
  __device__ __forceinline__ int value(const RouteParams& params) const {
    return high_ == 0 && low_ < static_cast<uint32_t>(params.local_experts) ? static_cast<int>(low_) : -1;
  }

 private:
  uint32_t low_, high_ = 0;
};

}  // namespace ng::gpu::route
