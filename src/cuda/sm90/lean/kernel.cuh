// A small GEMM is bound by its own start and finish, so this kernel has no tensor map, cluster or producer.
// A CTA owns a few strips of sixteen weight rows. Each warp copies its own share of one strip, and while that
// is on its way the CTA quantises all the tokens for itself. Hopper's mma.sync has no FP8, so FP8 tokens are
// widened to fp16, which is exact, and every format is decoded as in a weight-only call.
#pragma once

#include "cuda/formats/weight_only.cuh"
#include "cuda/parts/mma.cuh"
#include "cuda/parts/ring.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/lean/tokens.cuh"

namespace ng::sm90::lean {

__device__ __forceinline__ void wait_until_pending(int groups) {
  static_assert(kMaxLeanStages == 4);
  if (groups == 0) ptx::cp_async_wait_group<0>();
  if (groups == 1) ptx::cp_async_wait_group<1>();
  if (groups == 2) ptx::cp_async_wait_group<2>();
  if (groups == 3) ptx::cp_async_wait_group<3>();
  if (groups == 4) ptx::cp_async_wait_group<4>();
  __syncwarp();
}

// A warp issues these one at a time, so they are spread over all the warps.
__device__ __forceinline__ void prefetch_weights(const Params& params, int warp) {
  const int rows = params.strips * kStripRows,
            own = own_lane() * static_cast<int>(blockDim.x / kLanes) + warp;
  const int row = static_cast<int>(blockIdx.x) * rows + own;
  if (own < rows && row < params.n && params.prefetch_bytes > 0)
    ptx::cp_async_bulk_prefetch_l2(params.weights + row * params.weight_pitch, params.prefetch_bytes);
}

// One warp's share of a strip: every split_k-th stage. Rows past N and tokens past M may hold
// anything, and are never stored.
template <WeightFormat kFormat, MmaType kTokens, int kRows>
class StripPart {
 public:
  __device__ __forceinline__ StripPart(const Params& params, int warp) : params_(params), warp_(warp) {
    strip_ = params.split_k.quotient(warp);
    part_ = warp - strip_ * params.split_k.value;
    const int row = first_row() + own_lane() / 8;
    source_ = params.weights + row * params.weight_pitch;
    rows_left_ = params.n - row;
  }

  // cp.async moves whole aligned words, so a row keeps its place in its first word. Zeros follow it, which
  // are finite in every dtype.
  __device__ __forceinline__ void copy_table(const RowTable& table, int start, int pitch) const {
    const int row = own_lane() / 2;
    const uint8_t* source = table.row(weight_row(row));
    const int skew = skew_of(source), to = start + (strip_ * kStripRows + row) * pitch;
#pragma unroll 1
    for (int byte = 4 * (2 * part_ + own_lane() % 2); byte < pitch; byte += 8 * params_.split_k.value)
      ptx::cp_async_4(address_of(to + byte), source - skew + byte, max(min(skew + table.bytes - byte, 4), 0));
  }

  __device__ __forceinline__ void fill_stages() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = own_lane() / 4 + 8 * h, own = strip_ * kStripRows + row, n = weight_row(row);
      scales_[h] = params_.layout.scales + own * params_.layout.scale_pitch + skew_of(params_.scales.row(n));
      zeros_[h] = scales_[h];
      if (kInfo.zero_point && params_.zeros.data != nullptr) {
        zeros_[h] = params_.layout.zeros + own * params_.layout.zero_pitch + skew_of(params_.zeros.row(n));
        zero_mask_ = 0xFF;
      }
      if (kInfo.global_scale && params_.global_scales.data != nullptr)
        global_scales_[h] = *params_.global_scales.at(0, n);
    }
#pragma unroll 1
    for (int slot = 0; slot < params_.stages; ++slot) copy(slot, part_ + slot * params_.split_k.value);
  }

  __device__ __forceinline__ void multiply() {
    const int step = params_.split_k.value;
    gpu::Cursor at;
#pragma unroll 1
    for (int stage = part_; stage * kStageK < params_.k; stage += step) {
      wait_until_pending(params_.stages - 1);
#pragma unroll
      for (int first = 0; first < kStageK; first += kGroupK) multiply_group(at.slot, stage, first);
      __syncwarp();
      copy(at.slot, stage + params_.stages * step);
      at.advance(params_.stages);
    }
  }

  // By the whole CTA. The warps of a strip leave their sums in their first stages, and add them up in order.
  __device__ __forceinline__ void finish() const {
    static_assert(kMaxLeanRows * kStripRows * sizeof(float) <= kLeanStageBytes);
    const int lane = own_lane(), parts = params_.split_k.value;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      sum_of(warp_, i / 4 * kLeanStepM + lane % 4 * 2 + i % 2, i / 2 % 2 * 8 + lane / 4) =
          accum_[i / 4][i % 4];
    __syncthreads();
    const int row = lane % kStripRows, n = first_row() + row;
    if (n >= params_.n) return;
    const View &bias = params_.bias, &add = params_.add, &out = params_.out;
#pragma unroll 1
    for (int m = 2 * part_ + lane / kStripRows; m < params_.m; m += 2 * parts) {
      float sum[1] = {};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) sum[0] += sum_of(warp_ - part_ + part, m, row);
      if (bias.present()) sum[0] += gpu::load_float(bias, n * bias.col_stride);
      if (add.present()) sum[0] += gpu::load_float(add, add.offset(0, m, n));
      gpu::store_floats(out.data, m * out.row_stride + n, sum, out.dtype);
    }
  }

 private:
  using Sizes = gpu::Sizes<kFormat>;
  static constexpr FormatInfo kInfo = info_of(kFormat);
  static constexpr bool kFp8Tokens = kTokens == MmaType::kE4m3;
  static constexpr int kSteps = kRows / kLeanStepM, kStageK = lean_stage_k(kFormat);
  static constexpr int kGroupK = kInfo.global_scale ? kTileK : Sizes::kGroupK;  // of one promotion
  using Reader = gpu::WeightOnly<kFormat, kFp8Tokens ? MmaType::kFloat16 : kTokens>;

  __device__ __forceinline__ static int skew_of(const uint8_t* source) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(source) % 4);
  }
  __device__ __forceinline__ int first_row() const {
    return (static_cast<int>(blockIdx.x) * params_.strips + strip_) * kStripRows;
  }
  __device__ __forceinline__ int weight_row(int row) const { return min(first_row() + row, params_.n - 1); }

  // Each of eight rows has its pieces of 16 bytes in another order, so that their loads meet no bank twice.
  __device__ __forceinline__ int weights_at(int slot, int row, int byte) const {
    return (warp_ * params_.stages + slot) * kLeanStageBytes + row * kLeanRowBytes +
           (byte ^ (row % 4 * 32 + row / 4 % 2 * 16));
  }
  __device__ __forceinline__ float& sum_of(int warp, int token, int row) const {
    return shared_at<float>(warp * params_.stages * kLeanStageBytes + (token * kStripRows + row) * 4);
  }

  // Past K the group is empty, which keeps the count of pending ones.
  __device__ __forceinline__ void copy(int slot, int stage) const {
    if (stage * kStageK < params_.k) {
      const int byte = own_lane() % 8 * 16, from = stage * kLeanRowBytes + byte;
      const int bytes = from * (kStageK / kLeanRowBytes) < params_.k ? 16 : 0;
      const uint8_t* source = source_ + from;
#pragma unroll
      for (int first = 0; first < kStripRows; first += 4, source += 4 * params_.weight_pitch) {
        if (first < rows_left_)
          ptx::cp_async_16(address_of(weights_at(slot, first + own_lane() / 8, byte)), source, bytes);
      }
    }
    ptx::cp_async_commit_group();
  }

  // Of the weights that are `k` into a stage.
  __device__ __forceinline__ static int group_of(int stage, int k) {
    return stage * (kStageK / Sizes::kGroupK) + k / Sizes::kGroupK;
  }

  // Here and in word_of, `h` picks one of the lane's two rows.
  __device__ __forceinline__ float scale_of(int h, int group) const {
    if constexpr (kInfo.global_scale) return global_scales_[h];
    if constexpr (kFormat == WeightFormat::kMxfp4) return gpu::decode_e8m0(shared_memory[scales_[h] + group]);
    const uint8_t* scale = shared_memory + scales_[h] + group * params_.scale_step;
    return Sizes::kGroupScaled ? gpu::load_shared_scale<kFormat>(scale, params_.scale_dtype)
                               : gpu::load_scale(scale, params_.scale_dtype);
  }

  // What the decoder needs beside the weights.
  __device__ __forceinline__ uint32_t word_of(int h, int group) const {
    if constexpr (kInfo.global_scale)
      return Reader::word_for(shared_memory[scales_[h] + own_lane() % 4 / 2 + group] * 0x101U);
    return Reader::word_for(kInfo.zero_point && !kFp8Tokens ? shared_memory[zeros_[h] + group] & zero_mask_
                                                            : 0);
  }

  __device__ __forceinline__ uint4 eight_of_token(int token, int k) const {
    const int row = params_.layout.tokens + min(token, params_.m - 1) * params_.layout.token_pitch;
    if constexpr (kFp8Tokens)
      return gpu::WeightOnly<WeightFormat::kFp8, MmaType::kFloat16>().read8(shared_memory + row + k, 0);
    return shared_at<uint4>(row + 2 * k);
  }

  // The K of one promotion, from `first` of a stage on.
  __device__ __forceinline__ void multiply_group(int slot, int stage, int first) {
    const int g = own_lane() / 4, t = own_lane() % 4;
    float products[kSteps][4] = {};
    uint32_t words[2];
#pragma unroll
    for (int k = first; k < first + kGroupK; k += 32) {
      if (k % Sizes::kGroupK == 0) {
        words[0] = word_of(0, group_of(stage, k));
        words[1] = word_of(1, group_of(stage, k));
      }
      const int place = weights_at(slot, g, (k / 8 + t) * kInfo.bits);
      const uint4 upper = Reader().read8(shared_memory + place, words[0]),
                  lower = Reader().read8(shared_memory + place + 8 * kLeanRowBytes, words[1]);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 tokens = eight_of_token(step * kLeanStepM + g, stage * kStageK + 8 * t + k);
        gpu::mma_pieces<Reader::kMma>(products[step], upper, lower, Reader::reorder(tokens));
      }
    }
    const float row_scales[] = {scale_of(0, group_of(stage, first)), scale_of(1, group_of(stage, first))};
    const int k_tile = stage * (kStageK / kTileK) + first / kTileK;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int place = params_.layout.token_scales + (k_tile * kMaxLeanRows + step * kLeanStepM + 2 * t) * 4;
      const float2 two = kFp8Tokens ? shared_at<float2>(place) : float2{1.0F, 1.0F};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        accum_[step][i] =
            fmaf(products[step][i], row_scales[i / 2] * (i % 2 == 0 ? two.x : two.y), accum_[step][i]);
    }
  }

  const Params& params_;
  int warp_, strip_, part_;
  const uint8_t* source_;     // the first of the rows that the lane copies, which are four apart
  int rows_left_;             // from that one on
  int scales_[2], zeros_[2];  // where those of the two rows that it multiplies start
  uint32_t zero_mask_ = 0;    // in place of a branch
  float global_scales_[2] = {1.0F, 1.0F};
  float accum_[kSteps][4] = {};
};

// For the fewest tokens it leaves half of the registers to the next kernel.
template <WeightFormat kFormat, MmaType kTokens, int kRows>
__global__ void __launch_bounds__(kLeanWarps* kLanes, kRows == kLeanStepM ? 2 : 1)
    kernel(const __grid_constant__ Params params) {
  const int warp = gpu::warp_index();
  prefetch_weights(params, warp);
  StripPart<kFormat, kTokens, kRows> strip(params, warp);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  const gpu::FixedScale fixed(params.static_scale);
  copy_tokens<kTokens>(params, warp);
  strip.copy_table(params.scales, params.layout.scales, params.layout.scale_pitch);
  if (info_of(kFormat).zero_point && params.zeros.data != nullptr)
    strip.copy_table(params.zeros, params.layout.zeros, params.layout.zero_pitch);
  ptx::cp_async_commit_group();
  strip.fill_stages();

  wait_until_pending(params.stages);
  if (kTokens == MmaType::kE4m3 && params.token_dtype != NG_E4M3) quantize_tokens(params, warp, fixed);
  __syncthreads();
  strip.multiply();
  strip.finish();
}

}  // namespace ng::sm90::lean
