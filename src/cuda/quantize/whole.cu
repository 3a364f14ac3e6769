// One dynamic scale for a large contiguous tensor of 16-bit values. The first kernel leaves each CTA's amax
// in the workspace. The second walks backwards, so that it finds what was read last still in L2.
//
// One kernel that held the tensor on chip would be a quarter faster, but would need all its CTAs resident.
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/job.hpp"

namespace ng::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kCtasOnSm = 3;
constexpr int kHeld = 4;
constexpr int kRound = kThreads * kHeld;  // vectors

struct Params {
  Source source;
  uint2* out;
  float* scale;
  ScaleRule rule;
  int64_t vectors;
  float* cta_amax;
};

template <bool kLastUse>
__device__ __forceinline__ void load_round(const Params& params, int64_t first, HalfChunk (&held)[kHeld]) {
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot) {
    const uint4* source = static_cast<const uint4*>(params.source.data) + first + slot * kThreads;
    uint4 vector{};
    if (first >= 0 && first + slot * kThreads < params.vectors)
      vector = kLastUse ? __ldcs(source) : __ldcg(source);
    held[slot] = {{vector.x, vector.y, vector.z, vector.w}};
  }
}

__global__ void __launch_bounds__(kThreads, kCtasOnSm) measure_kernel(const __grid_constant__ Params params) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  float amax = 0.0F;
#pragma unroll 1
  for (int64_t first = blockIdx.x * kRound + threadIdx.x; first < params.vectors;
       first += gridDim.x * kRound) {
    HalfChunk held[kHeld];
    load_round<false>(params, first, held);
#pragma unroll
    for (const HalfChunk& chunk : held) amax = max_nan(amax, chunk.amax(params.source));
  }
  amax = amax_over_cta(amax);
  if (threadIdx.x == 0) params.cta_amax[blockIdx.x] = amax;
}

__global__ void __launch_bounds__(kThreads, kCtasOnSm) apply_kernel(const __grid_constant__ Params params) {
  ptx::griddepcontrol_launch_dependents();
  int64_t first = (ceil_div(params.vectors, kRound) - 1 - blockIdx.x) * kRound + threadIdx.x;
  ptx::griddepcontrol_wait();
  HalfChunk held[kHeld];
  load_round<true>(params, first, held);
  const float amax = amax_over_cta(threadIdx.x < gridDim.x ? params.cta_amax[threadIdx.x] : 0.0F);
  const float scale = dynamic_scale(params.rule, amax);
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.scale = scale;
  const float inverse = inverse_of(scale);
#pragma unroll 1
  while (first >= 0) {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      const auto chunk = held[slot].floats(params.source);
      if (first + slot * kThreads < params.vectors)
        __stcs(params.out + first + slot * kThreads,
               {pack_e4m3(chunk.values, inverse), pack_e4m3(chunk.values + 4, inverse)});
    }
    first -= gridDim.x * kRound;
    load_round<true>(params, first, held);
  }
}

}  // namespace

void load_whole_kernels() {
  load_kernel(measure_kernel);
  load_kernel(apply_kernel);
}

bool whole_can_run(const Job& job) {
  const View& x = job.x;
  const Scales& scales = job.out.scales;
  return job.out.dtype == NG_E4M3 && !job.static_scale && !job.gated() && !job.counts.present() &&
         x.groups == 1 && scales.block_rows >= x.rows && scales.block_cols >= x.cols &&
         x.dtype != NG_FLOAT32 && job.vectorised() && x.row_stride == x.cols &&
         job.out.row_stride == x.cols && blocks_workspace(job) > 0;
}

void run_whole(const Job& job, const Context& context) {
  const int64_t vectors = job.x.rows * job.x.cols / kVectorWidth;
  const auto amax_slots = static_cast<int64_t>(blocks_workspace(job) / sizeof(float));
  const Grid grid = job.grid(
      std::min<int64_t>({ceil_div(vectors, kRound), amax_slots, kCtasOnSm * job.sms, kThreads}), kThreads);
  const Params params{job.source, static_cast<uint2*>(job.out.data),     job.out.scales.data, job.rule,
                      vectors,    static_cast<float*>(context.workspace)};
  launch(measure_kernel, grid, context.stream, params);
  launch(apply_kernel, grid, context.stream, params);
}

}  // namespace ng::gpu
