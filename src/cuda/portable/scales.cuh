// How a stage gets its weight scales, as FP32. Each producer thread brings those of one row.
#pragma once

#include "cuda/parts/numbers.cuh"
#include "cuda/portable/stage.cuh"

namespace ng::portable {

static_assert(kProducerThreads == kTileN && kProducerThreads == kMaxTileM);

__device__ __forceinline__ int producer_index() { return static_cast<int>(threadIdx.x) - kConsumerThreads; }

template <class Traits>
class WeightScales {
 public:
  __device__ __forceinline__ WeightScales(const Params& params, const Tile& tile) {
    const int row = tile.weight_row(params, producer_index());
    scales_ = params.gemm.weight_scales.address(tile.group, row);
    if constexpr (kHasZeros) {
      if (params.gemm.zeros.data != nullptr) zeros_ = params.gemm.zeros.address(tile.group, row);
    }
    if constexpr (kHasTwoLevels) {
      if (params.gemm.global_scales.data != nullptr)
        global_scale_ = *params.gemm.global_scales.at(tile.group, row);
    }
  }

  // All the producers call this together. cp.async moves at least four aligned bytes and converts nothing, so
  // other scales pass through registers.
  __device__ __forceinline__ void copy(const Params& params, const Stage& stage, int k_tile) const {
    if (!kHasZeros && !kHasTwoLevels && params.gemm.weight_scales.dtype == NG_FLOAT32) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        ptx::cp_async_4(stage.address() + set * kScaleSetBytes + producer_index() * 4,
                        scale_of<float>(params, index_of(params, k_tile, set)),
                        has_set(params, k_tile, set) ? 4 : 0);
      }
      return;
    }
    uint32_t stored[kSets] = {}, beside[kSets] = {};  // 0 is finite in every dtype
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      if (has_set(params, k_tile, set)) load(params, index_of(params, k_tile, set), stored[set], beside[set]);
    }
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      store(params, stage.memory() + set * kScaleSetBytes + producer_index() * 4, stored[set], beside[set]);
    // A copy's arrival does not release plain stores; after this barrier, the first producer's does.
    __syncwarp();
    ptx::bar_sync(kProducerBarrier, kProducerThreads);
  }

 private:
  static constexpr int kSets = Traits::kScalesInKTile;
  static constexpr bool kHasZeros = kWeightOnly<Traits> && info_of(Traits::kFormat).zero_point;
  static constexpr bool kHasTwoLevels = info_of(Traits::kFormat).global_scale;

  __device__ __forceinline__ static bool has_set(const Params& params, int k_tile, int set) {
    return set * Traits::kGroupK < params.gemm.k - k_tile * kTileK;
  }

  // Of a set's first scale, along K.
  __device__ __forceinline__ static int index_of(const Params& params, int k_tile, int set) {
    return kWeightOnly<Traits> ? (k_tile * kTileK + set * Traits::kGroupK) >> params.gemm.group_shift
                               : k_tile * kSets + set;
  }

  template <class Scale>
  __device__ __forceinline__ const Scale* scale_of(const Params& params, int index) const {
    return reinterpret_cast<const Scale*>(scales_) + index * params.gemm.weight_scales.k_stride;
  }

  // Nothing here waits for a load.
  __device__ __forceinline__ void load(const Params& params, int index, uint32_t& stored,
                                       uint32_t& beside) const {
    const int shift = kHasTwoLevels ? 0 : params.gemm.weight_scales.shift;
    if (shift == 0) stored = *scale_of<uint8_t>(params, index);
    if (shift == 1) stored = *scale_of<uint16_t>(params, index);
    if (kHasZeros && shift == 2) stored = *scale_of<uint32_t>(params, index);
    if (kHasTwoLevels) beside = *scale_of<uint8_t>(params, index + 1);
    if (kHasZeros && zeros_ != nullptr) beside = zeros_[index * params.gemm.zeros.k_stride];
  }

  __device__ __forceinline__ void store(const Params& params, uint8_t* to, uint32_t stored,
                                        uint32_t beside) const {
    const ng_format dtype = params.gemm.weight_scales.dtype;
    *reinterpret_cast<float*>(to) = kHasTwoLevels                      ? global_scale_
                                    : kHasZeros && dtype == NG_FLOAT32 ? __uint_as_float(stored)
                                    : dtype == NG_E8M0                 ? gpu::decode_e8m0(stored)
                                                                       : gpu::unpack_pair(stored, dtype).x;
    if constexpr (kHasZeros || kHasTwoLevels) {
      constexpr StageOffsets kOffsets = offsets_of<Traits>();
      *reinterpret_cast<uint32_t*>(to + kOffsets.decoding_words) =
          Traits::word_for(kHasZeros ? beside : stored | beside << 8);
    }
  }

  const uint8_t* scales_;
  const uint8_t* zeros_ = nullptr;
  float global_scale_ = 1.0F;
};

}  // namespace ng::portable
