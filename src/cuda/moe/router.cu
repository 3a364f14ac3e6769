// A block's logits. In decode the router's few megabytes are all latency, so lanes load their MMA operands
// straight from memory, all at once and with no stage between. A sum does not depend on the order of its
// terms, so a lane takes eight neighbours of each 32 along K.
#include <utility>

#include "cuda/moe/route.hpp"
#include "cuda/parts/mma.cuh"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::gpu {
namespace {

using plan::kRouterStepK;
using plan::kRouterWarps;
using plan::RouterTile;

struct RouterParams : RouterProblem {
  Divisor n_tiles, parts;
  int warp_k;     // of K, for each warp of each part
  int64_t units;  // parts of tiles
};

// One lane's place in a row.
struct Row {
  const uint8_t* data;
  ng_format dtype;

  __device__ __forceinline__ static Row of(const View& view, int64_t row) {
    return {
        static_cast<const uint8_t*>(view.data) + row * view.row_stride * (view.dtype == NG_FLOAT32 ? 4 : 2),
        view.dtype};
  }

  __device__ __forceinline__ uint4 load(int byte, bool exists) const {
    return exists ? *reinterpret_cast<const uint4*>(data + byte) : uint4{};
  }
};

// Tokens and weights of one 16-bit dtype.
template <MmaType kType>
struct Matched {
  using Weights = uint4;

  __device__ __forceinline__ static Weights load(const Row& row, int k, bool exists) {
    return row.load(2 * k, exists);
  }
  __device__ __forceinline__ static void multiply(float (&accum)[4], uint4 upper, uint4 lower, ng_format,
                                                  const Weights& weights, ng_format) {
    mma_pieces<kType>(accum, upper, lower, weights);
  }
};

// Any others. TF32 holds a 16-bit value exactly, and two of them hold 22 bits of an FP32 weight.
struct Mixed {
  struct Weights {
    uint4 low, high;  // the second only of FP32
  };

  __device__ __forceinline__ static Weights load(const Row& row, int k, bool exists) {
    const bool wide = row.dtype == NG_FLOAT32;
    return {row.load(wide ? 4 * k : 2 * k, exists), row.load(4 * k + 16, exists && wide)};
  }

  __device__ __forceinline__ static uint2 widened(uint32_t pair, ng_format dtype) {
    const float2 two = unpack_pair(pair, dtype);
    return {__float_as_uint(two.x), __float_as_uint(two.y)};
  }

  __device__ __forceinline__ static void multiply(float (&accum)[4], uint4 upper, uint4 lower,
                                                  ng_format x_dtype, const Weights& weights,
                                                  ng_format dtype) {
    constexpr uint32_t kTf32Bits = 0xFFFFE000;
    const uint32_t uppers[] = {upper.x, upper.y, upper.z, upper.w},
                   lowers[] = {lower.x, lower.y, lower.z, lower.w};
    const auto& [low, high] = weights;
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 whole =
          dtype == NG_FLOAT32 ? uint2{words[2 * i], words[2 * i + 1]} : widened(words[i], dtype);
      const uint2 first{whole.x & kTf32Bits, whole.y & kTf32Bits};
      const uint2 rest{__float_as_uint(__uint_as_float(whole.x) - __uint_as_float(first.x)),
                       __float_as_uint(__uint_as_float(whole.y) - __uint_as_float(first.y))};
      const uint2 a = widened(uppers[i], x_dtype), b = widened(lowers[i], x_dtype);
      ptx::mma_tf32(accum, a, b, rest);
      ptx::mma_tf32(accum, a, b, first);
    }
  }
};

// A warp's share of one part of one tile. Rows past an edge repeat the last one, and are never stored.
template <class Operands, size_t kRow>
class WarpTile {
 public:
  static constexpr RouterTile kTile = plan::kRouterTiles[kRow];
  static constexpr int kM = kTile.steps_m, kN = kTile.steps_n, kWarpsK = kTile.warps_k(),
                       kWarpsN = kTile.warps_n;
  static constexpr int kTileM = kTile.tile_m(), kTileN = kTile.tile_n();

  __device__ __forceinline__ WarpTile(const RouterParams& params, int unit) : params_(params) {
    const int tile = params.parts.quotient(unit), m_tile = params.n_tiles.quotient(tile);
    const int warp = warp_index(), place = warp / kWarpsK;
    part_ = unit - tile * params.parts.value;
    first_token_ = int64_t{m_tile} * kTileM + place / kWarpsN * 16 * kM;
    first_column_ = (tile - m_tile * params.n_tiles.value) * kTileN + place % kWarpsN * 8 * kN;
    first_k_ = (part_ * kWarpsK + warp % kWarpsK) * params.warp_k;
    end_k_ = min(first_k_ + params.warp_k, static_cast<int>(params.x.cols));
#pragma unroll
    for (int i = 0; i < 2 * kM; ++i)
      tokens_[i] = Row::of(params.x, min(first_token_ + 8 * i + lane_index() / 4, params.x.rows - 1));
#pragma unroll
    for (int i = 0; i < kN; ++i) {
      const int column = min(first_column_ + 8 * i + lane_index() / 4, params.columns() - 1);
      weights_[i] = column < params.weight_rows() ? Row::of(params.weight, column) : Row::of(params.gate, 0);
    }
  }

  // Of the weights' first lines.
  __device__ __forceinline__ void prefetch() const {
    constexpr int kLine = 128, kMostBytes = 8 * kLine;
#pragma unroll
    for (const Row& row : weights_) {
      const int size = row.dtype == NG_FLOAT32 ? 4 : 2,
                end = min(end_k_ * size, first_k_ * size + kMostBytes);
      for (int byte = first_k_ * size + lane_index() % 4 * kLine; byte < end; byte += 4 * kLine)
        ptx::prefetch_l2(row.data + byte);
    }
  }

  __device__ __forceinline__ void multiply() {
    constexpr int kInFlight = kM == 1 ? 8 : kM == 2 ? 4 : sizeof(typename Operands::Weights) == 16 ? 2 : 1;
#pragma unroll 1
    for (int first = first_k_; first < end_k_; first += kInFlight * kRouterStepK) {
      uint4 tokens[kInFlight][2 * kM];
      typename Operands::Weights weights[kInFlight][kN];
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        const int k = first + step * kRouterStepK + lane_index() % 4 * 8;
#pragma unroll
        for (int i = 0; i < kN; ++i) weights[step][i] = Operands::load(weights_[i], k, k < end_k_);
#pragma unroll
        for (int i = 0; i < 2 * kM; ++i) tokens[step][i] = tokens_[i].load(2 * k, k < end_k_);
      }
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
#pragma unroll
        for (int i = 0; i < kM * kN; ++i) {
          Operands::multiply(accum_[i / kN][i % kN], tokens[step][i / kN * 2], tokens[step][i / kN * 2 + 1],
                             params_.x.dtype, weights[step][i % kN], weights_[i % kN].dtype);
        }
      }
    }
  }

  // By the whole CTA. Warps that shared K add up their sums in order, sixteen tokens at a time.
  __device__ __forceinline__ void finish() const {
    __shared__ float4 sums[kWarpsK][kN][kLanes];
    const int warp = warp_index(), lane = lane_index();
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      if constexpr (kWarpsK == 1) {
#pragma unroll
        for (int n = 0; n < kN; ++n) store(m, n, own(m, n));
      } else {
#pragma unroll
        for (int n = 0; n < kN; ++n) sums[warp][n][lane] = own(m, n);
        __syncthreads();
        if (warp < kN) {
          float4 total{};
#pragma unroll
          for (const auto& of_warp : sums) {
            const float4 four = of_warp[warp][lane];
            total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
          }
          store(m, warp, total);
        }
        __syncthreads();
      }
    }
  }

 private:
  __device__ __forceinline__ float4 own(int m, int n) const {
    return {accum_[m][n][0], accum_[m][n][1], accum_[m][n][2], accum_[m][n][3]};
  }

  __device__ __forceinline__ void store(int m, int n, float4 four) const {
    const View& logits = params_.logits;
    const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t token = first_token_ + 16 * m + i / 2 * 8 + lane_index() / 4;
      const int column = first_column_ + 8 * n + lane_index() % 4 * 2 + i % 2;
      if (token < logits.rows && column < logits.cols)
        static_cast<float*>(logits.data)[part_ * logits.group_stride + token * logits.row_stride + column] =
            values[i];
    }
  }

  const RouterParams& params_;
  int64_t first_token_;
  int first_column_, part_, first_k_, end_k_;
  Row tokens_[2 * kM], weights_[kN];
  float accum_[kM][kN][4] = {};
};

// Without the 1, ptxas saves registers by waiting for each few loads in turn.
template <class Operands, size_t kRow>
__global__ void __launch_bounds__(kRouterWarps* kLanes, 1)
    router_kernel(const __grid_constant__ RouterParams params) {
#pragma unroll 1
  for (int64_t unit = blockIdx.x; unit < params.units; unit += gridDim.x) {
    WarpTile<Operands, kRow> tile(params, static_cast<int>(unit));
    if (unit == blockIdx.x) {
      tile.prefetch();
      ptx::griddepcontrol_wait();
      ptx::griddepcontrol_launch_dependents();
    }
    tile.multiply();
    tile.finish();
  }
}

using Kernels = std::array<void (*)(RouterParams), plan::kRouterTiles.size()>;

template <class Operands>
Kernels kernels_for() {
  return []<size_t... kRows>(std::index_sequence<kRows...>) {
    return Kernels{router_kernel<Operands, kRows>...};
  }
  (std::make_index_sequence<plan::kRouterTiles.size()>());
}

const Kernels kBfloat16Kernels = kernels_for<Matched<MmaType::kBfloat16>>(),
              kFloat16Kernels = kernels_for<Matched<MmaType::kFloat16>>(),
              kMixedKernels = kernels_for<Mixed>();

const Kernels& kernels_of(const RouterProblem& problem) {
  for (const View* weights : {&problem.weight, &problem.gate}) {
    if (weights->present() && weights->dtype != problem.x.dtype) return kMixedKernels;
  }
  return problem.x.dtype == NG_FLOAT16 ? kFloat16Kernels : kBfloat16Kernels;
}

}  // namespace

void load_router_kernels() {
  // The two smallest tiles leave their SM set up for the next kernels, which join them there. Others need L1.
  for (const Kernels* kernels : {&kBfloat16Kernels, &kFloat16Kernels, &kMixedKernels}) {
    for (size_t row = 0; row < kernels->size(); ++row) load_kernel(kernels->at(row), row < 2 ? 1 : 0);
  }
}

void run(const plan::RouterPlan& plan, const RouterProblem& problem, const Placement& placement) {
  const RouterTile& tile = plan::kRouterTiles.at(plan.tile);
  const int64_t units = tile.count(problem) * plan.parts;
  if (units == 0) return;
  const auto warp_k =
      static_cast<int>(round_up(ceil_div(problem.x.cols, plan.parts * tile.warps_k()), kRouterStepK));
  const RouterParams params{problem, Divisor::of(ceil_div(problem.columns(), tile.tile_n())),
                            Divisor::of(plan.parts), warp_k, units};
  launch(kernels_of(problem).at(plan.tile), limited_grid(units, kRouterWarps * kLanes, placement.max_ctas()),
         placement.stream, params);
}

}  // namespace ng::gpu
