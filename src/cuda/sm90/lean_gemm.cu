// A small GEMM is bound by its own start and finish, so this kernel has no tensor map, cluster or producer.
// A CTA owns a few strips of sixteen weight rows. Each warp copies its own share of one strip's K tiles, and
// while those are on their way the CTA quantises all the tokens for itself.
#include "cuda/parts/group_quantizer.cuh"
#include "cuda/parts/ring.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm90/lean_gemm.hpp"

namespace ng::sm90 {
namespace {

using gpu::kGroupLanes;
using gpu::kLanes;

extern __shared__ __align__(128) uint8_t memory[];

// Roughly in order of use, since each line of parameters is a cache miss.
struct Params {
  const uint8_t *weights, *tokens;
  int64_t weight_pitch, token_pitch;
  int m, n, k;
  int strips, stages, prefetch_bytes;
  Divisor k_tiles, split_k;
  ng_format token_dtype;
  bool per_row;  // how 16-bit tokens are scaled, unless statically
  const float* static_scale;
  LeanLayout layout;
  gpu::ScaleTable weight_scales, token_scales;
  View out, bias, add;
};

template <class Value>
__device__ __forceinline__ Value& shared_at(int offset) {
  return *reinterpret_cast<Value*>(memory + offset);
}

__device__ __forceinline__ uint32_t address_of(int offset) { return ptx::shared_address(memory) + offset; }

__device__ __forceinline__ int own_lane() { return static_cast<int>(threadIdx.x % kLanes); }

__device__ __forceinline__ void wait_until_pending(int groups) {
  static_assert(kMaxLeanStages == 4);
  if (groups == 0) ptx::cp_async_wait_group<0>();
  if (groups == 1) ptx::cp_async_wait_group<1>();
  if (groups == 2) ptx::cp_async_wait_group<2>();
  if (groups == 3) ptx::cp_async_wait_group<3>();
  if (groups == 4) ptx::cp_async_wait_group<4>();
  __syncwarp();
}

// ---- Tokens

// One lane's sixteen values of one token's K tile. Lanes past the last group repeat that one.
struct Piece {
  int group, row, k_tile, byte;

  [[nodiscard]] __device__ __forceinline__ int col() const { return k_tile * kTileK + byte; }
  [[nodiscard]] __device__ __forceinline__ int place(const LeanLayout& layout) const {
    return layout.tokens + row * layout.token_pitch + col();
  }
  [[nodiscard]] __device__ __forceinline__ int scale_place(const LeanLayout& layout) const {
    return layout.token_scales + (k_tile * kMaxLeanRows + row) * 4;
  }
};

template <class Visit>
__device__ __forceinline__ void for_own_pieces(const Params& params, int warp, Visit visit) {
  const int groups = params.m * params.k_tiles.value;
#pragma unroll 1
  for (int first = warp * (kLanes / kGroupLanes); first < groups;
       first += static_cast<int>(blockDim.x) / kGroupLanes) {
    const int group = min(first + own_lane() / kGroupLanes, groups - 1), row = params.k_tiles.quotient(group);
    visit(Piece{group, row, group - row * params.k_tiles.value, own_lane() % kGroupLanes * 16});
  }
}

__device__ __forceinline__ void copy_tokens(const Params& params, int warp) {
  const LeanLayout& layout = params.layout;
  for_own_pieces(params, warp, [&](const Piece& piece) {
    const uint8_t* row = params.tokens + piece.row * params.token_pitch;
    if (params.token_dtype == NG_E4M3) {
      ptx::cp_async_16_alone(address_of(piece.place(layout)), row + piece.col(),
                             piece.col() < params.k ? 16 : 0);
      if (piece.byte == 0)
        ptx::cp_async_4(address_of(piece.scale_place(layout)),
                        params.token_scales.at(0, piece.row, piece.k_tile));
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = half * kTileK + piece.byte, from = piece.k_tile * 2 * kTileK + byte;
      ptx::cp_async_16_alone(address_of(layout.stored + piece.group * 2 * kTileK + byte), row + from,
                             from < 2 * params.k ? 16 : 0);
    }
  });
  ptx::cp_async_commit_group();
}

__device__ __forceinline__ void read_stored(const Params& params, const Piece& piece,
                                            float (&values)[gpu::kLaneValues]) {
  const auto* stored = &shared_at<uint4>(params.layout.stored + 2 * (piece.group * kTileK + piece.byte));
  const uint4 low = stored[0], high = stored[1];
  const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < gpu::kLaneValues / 2; ++i) {
    const float2 two = gpu::unpack_pair(pairs[i], params.token_dtype);
    values[2 * i] = two.x;
    values[2 * i + 1] = two.y;
  }
}

// A warp reads only what it copied itself.
__device__ __forceinline__ void quantize_tokens(const Params& params, int warp, gpu::FixedScale fixed) {
  const LeanLayout& layout = params.layout;
  float* amaxes = &shared_at<float>(layout.amaxes);
  float values[gpu::kLaneValues];
  if (params.per_row) {
    for_own_pieces(params, warp, [&](const Piece& piece) {
      read_stored(params, piece, values);
      amaxes[piece.group] = gpu::group_amax(values);
    });
    __syncthreads();
  }
  for_own_pieces(params, warp, [&](const Piece& piece) {
    if (params.per_row) {
      float amax = 0.0F;
      for (int k_tile = own_lane() % kGroupLanes; k_tile < params.k_tiles.value; k_tile += kGroupLanes)
        amax = gpu::max_nan(amax, amaxes[piece.row * params.k_tiles.value + k_tile]);
      fixed.exists = true;
      fixed.value = gpu::scale_for(gpu::max_over_lanes(amax, kGroupLanes));
    }
    read_stored(params, piece, values);
    const gpu::QuantizedLane own = gpu::quantize_group(values, fixed);
    shared_at<uint4>(piece.place(layout)) = own.bytes;
    shared_at<float>(piece.scale_place(layout)) = own.scale;
  });
}

// ---- Weights

// Sixteen e4m3 values as fp16. Hopper's mma.sync would widen them too, but anew for each MMA.
struct Halves {
  uint2 fours[4];

  __device__ __forceinline__ explicit Halves(uint4 bytes) {
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fours[i] = {gpu::e4m3_to_halves(words[i]), gpu::e4m3_to_halves(words[i] >> 16)};
  }
};

// A warp issues these one at a time, so they are spread over all the warps.
__device__ __forceinline__ void prefetch_weights(const Params& params, int warp) {
  const int rows = params.strips * kStripRows,
            own = own_lane() * static_cast<int>(blockDim.x / kLanes) + warp;
  const int row = static_cast<int>(blockIdx.x) * rows + own;
  if (own < rows && row < params.n && params.prefetch_bytes > 0)
    ptx::cp_async_bulk_prefetch_l2(params.weights + row * params.weight_pitch, params.prefetch_bytes);
}

// One warp's share of a strip: every split_k-th K tile. Rows past N repeat the last one, and are never
// stored.
template <int kSteps>
class StripPart {
 public:
  __device__ __forceinline__ StripPart(const Params& params, int warp) : params_(params), warp_(warp) {
    const int strip = params.split_k.quotient(warp), lane = own_lane();
    part_ = warp - strip * params.split_k.value;
    first_row_ = (static_cast<int>(blockIdx.x) * params.strips + strip) * kStripRows;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = min(first_row_ + 4 * i + lane / 8, params.n - 1);
      sources_[i] = params.weights + row * params.weight_pitch + lane % 8 * 16;
    }
    scale_ = params.weight_scales.at(0, min(first_row_ + lane % kStripRows, params.n - 1));
  }

  __device__ __forceinline__ void fill_stages() const {
#pragma unroll 1
    for (int slot = 0; slot < params_.stages; ++slot) copy(slot, part_ + slot * params_.split_k.value);
  }

  __device__ __forceinline__ void multiply() {
    const int step = params_.split_k.value;
    gpu::Cursor at;
#pragma unroll 1
    for (int k_tile = part_; k_tile < params_.k_tiles.value; k_tile += step) {
      wait_until_pending(params_.stages - 1);
      multiply_stage(at.slot, k_tile);
      __syncwarp();
      copy(at.slot, k_tile + params_.stages * step);
      at.advance(params_.stages);
    }
  }

  // By the whole CTA. The warps of a strip leave their sums in their first stages, and add them up in order.
  __device__ __forceinline__ void finish() const {
    static_assert(kMaxLeanRows * kStripRows * sizeof(float) <= kLeanStageBytes);
    const int lane = own_lane(), parts = params_.split_k.value;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      sums_of(warp_, i / 4 * kLeanStepM + lane % 4 * 2 + i % 2, i / 2 % 2 * 8 + lane / 4) =
          accum_[i / 4][i % 4];
    __syncthreads();
    const int row = lane % kStripRows, n = first_row_ + row;
    if (n >= params_.n) return;
    const View &bias = params_.bias, &add = params_.add, &out = params_.out;
#pragma unroll 1
    for (int m = 2 * part_ + lane / kStripRows; m < params_.m; m += 2 * parts) {
      float sum[1] = {};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) sum[0] += sums_of(warp_ - part_ + part, m, row);
      if (bias.present()) sum[0] += gpu::load_float(bias, n * bias.col_stride);
      if (add.present()) sum[0] += gpu::load_float(add, add.offset(0, m, n));
      gpu::store_floats(out.data, m * out.row_stride + n, sum, out.dtype);
    }
  }

 private:
  static constexpr int kCopies = kLeanStageBytes / (16 * kLanes);

  // The halves of odd rows are swapped, so that two rows' loads meet no bank twice.
  __device__ __forceinline__ int weights_at(int slot, int row, int byte) const {
    return (warp_ * params_.stages + slot) * kLeanStageBytes + row * kTileK + (byte ^ row % 2 * (kTileK / 2));
  }
  __device__ __forceinline__ int scale_at(int slot, int row) const {
    return params_.layout.weight_scales + ((warp_ * params_.stages + slot) * kStripRows + row) * 4;
  }
  __device__ __forceinline__ float& sums_of(int warp, int token, int row) const {
    return shared_at<float>(warp * params_.stages * kLeanStageBytes + (token * kStripRows + row) * 4);
  }

  // Past the last K tile the group is empty, which keeps the count of pending ones.
  __device__ __forceinline__ void copy(int slot, int k_tile) const {
    if (k_tile < params_.k_tiles.value) {
      const int lane = own_lane(), byte = lane % 8 * 16;
      const uint32_t to = address_of(weights_at(slot, lane / 8, byte));
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        ptx::cp_async_16(to + 4 * i * kTileK, sources_[i] + k_tile * kTileK,
                         k_tile * kTileK + byte < params_.k ? 16 : 0);
      if (lane < kStripRows)
        ptx::cp_async_4(address_of(scale_at(slot, lane)), scale_ + k_tile * params_.weight_scales.k_stride);
    }
    ptx::cp_async_commit_group();
  }

  // Tokens past the last repeat that one, with any scale, and are never stored.
  __device__ __forceinline__ void multiply_stage(int slot, int k_tile) {
    const LeanLayout& layout = params_.layout;
    const int g = own_lane() / 4, t = own_lane() % 4;
    float products[kSteps][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = half * (kTileK / 2) + 16 * t;
      const Halves upper(shared_at<uint4>(weights_at(slot, g, byte))),
          lower(shared_at<uint4>(weights_at(slot, g + 8, byte)));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int token = min(step * kLeanStepM + g, params_.m - 1);
        const Halves b(shared_at<uint4>(layout.tokens + token * layout.token_pitch + k_tile * kTileK + byte));
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::mma_f16(products[step], upper.fours[i], lower.fours[i], b.fours[i]);
      }
    }
    const float row_scales[] = {shared_at<float>(scale_at(slot, g)), shared_at<float>(scale_at(slot, g + 8))};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto two =
          shared_at<float2>(layout.token_scales + (k_tile * kMaxLeanRows + step * kLeanStepM + 2 * t) * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        accum_[step][i] =
            fmaf(products[step][i], row_scales[i / 2] * (i % 2 == 0 ? two.x : two.y), accum_[step][i]);
    }
  }

  const Params& params_;
  int warp_, part_, first_row_;
  const uint8_t* sources_[kCopies];
  const float* scale_;
  float accum_[kSteps][4] = {};
};

// Up to sixteen tokens, it leaves half of the registers to the next kernel.
template <int kSteps>
__global__ void __launch_bounds__(kLeanWarps* kLanes, kSteps <= 2 ? 2 : 1)
    lean_gemm_kernel(const __grid_constant__ Params params) {
  const int warp = gpu::warp_index();
  prefetch_weights(params, warp);
  StripPart<kSteps> strip(params, warp);
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  const gpu::FixedScale fixed(params.static_scale);
  copy_tokens(params, warp);
  strip.fill_stages();
  wait_until_pending(params.stages);
  if (params.token_dtype != NG_E4M3) quantize_tokens(params, warp, fixed);
  __syncthreads();
  strip.multiply();
  strip.finish();
}

const std::array kFunctions{lean_gemm_kernel<1>, lean_gemm_kernel<2>,
                            lean_gemm_kernel<kMaxLeanRows / kLeanStepM>};

}  // namespace

void load_lean_kernels(const Device& device) {
  for (const auto function : kFunctions) gpu::load_kernel(function, device.shared_bytes);
}

void run(const LeanPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const View &a = problem.a, &b = problem.b;
  const InputScaling& scaling = problem.a_scaling;
  const auto k = static_cast<int>(b.cols);
  const Params params{.weights = static_cast<const uint8_t*>(b.data),
                      .tokens = static_cast<const uint8_t*>(a.data),
                      .weight_pitch = b.row_stride,
                      .token_pitch = bytes_of(a.dtype, a.row_stride),
                      .m = static_cast<int>(a.rows),
                      .n = static_cast<int>(b.rows),
                      .k = k,
                      .strips = plan.strips,
                      .stages = plan.stages,
                      .prefetch_bytes = std::min(plan.prefetch * kTileK, k),
                      .k_tiles = Divisor::of(ceil_div(k, kTileK)),
                      .split_k = Divisor::of(plan.split_k),
                      .token_dtype = a.dtype,
                      .per_row = !scaling.per_group && !scaling.static_scale.present(),
                      .static_scale = scaling.static_scale.data,
                      .layout = layout_for(plan, problem),
                      .weight_scales = gpu::ScaleTable(b),
                      .token_scales = gpu::ScaleTable(a),
                      .out = problem.out,
                      .bias = problem.bias,
                      .add = problem.add};
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  const auto steps = static_cast<unsigned>(ceil_div(params.m, kLeanStepM));
  gpu::launch(kFunctions.at(std::bit_width(steps - 1)),
              placement.grid(static_cast<int>(plan.ctas(problem)), plan.warps() * kLanes, params.layout.end),
              placement.stream, params);
}

}  // namespace ng::sm90
