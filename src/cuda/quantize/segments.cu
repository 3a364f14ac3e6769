// The lean kernel. A segment is the part of one row that a team's registers hold, and is read once. The team
// is a warp, or a whole CTA where a row has one dynamic scale.
//
// With counts, the grid is no larger than the device, and its teams take the live segments in turn. Each lane
// holds one group's count, so a row of the grid serves a batch of 32 groups and dead rows cost nothing.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/job.hpp"

namespace ng::gpu {
namespace {

constexpr int kMaxThreads = 1024;  // which an SM can always hold, in CTAs of any size
constexpr int kSegmentThreads = 128;
constexpr int kMaxGridRows = 65535;
constexpr int64_t kMostTeams = int64_t{1} << 30;  // in one launch, so that indices have 32 bits

// Up to this many elements, latency matters more than bandwidth, and the GEMM that follows should be able
// to start on the same SMs.
constexpr int64_t kLargestSmallJob = int64_t{1} << 20;

enum class Output { kGroups, kRows, kStatic, kInt4, kFloat };

template <class ChunkType, Output kOutputKind, bool kIsSmall = false>
struct Variant {
  using Chunk = ChunkType;
  static constexpr Output kOutput = kOutputKind;
  static constexpr bool kSmall = kIsSmall;
  static constexpr bool kWholeRows = kOutput == Output::kRows;
  static constexpr int kHeld = kSmall && !kWholeRows ? 1 : std::clamp(16 / Chunk::kRegisters, 2, 4);
  static constexpr int kWarpCols = kLanes * kHeld * Chunk::kWidth;
};

struct Strides {
  int64_t group, row;

  __device__ int64_t at(uint32_t group_index, uint32_t row_index) const {
    return group_index * group + row_index * row;
  }
};

// Compact, because each line of it is a miss in the constant cache.
struct Params {
  Source source;
  void* out;
  float* scales;
  Strides x_strides, out_strides, scale_strides;
  int64_t scale_col_stride;
  int64_t cols;
  uint32_t groups, rows, segments;       // segments: in a row
  int scale_row_shift, scale_col_shift;  // from an element's index to its scale's
  ScaleRule rule;
  bool static_scale, masked;
  View counts;
};

// The inverse scale of each chunk, where the scales change along a row. The lanes of a run share kHeld
// scales, so each lane works out one, which it also writes unless it is given.
template <class V>
class RunScales {
 public:
  __device__ RunScales(const Params& params, int64_t row_offset, int64_t col) : params_(params) {
    const int shift = V::kOutput == Output::kGroups ? kGroupShift : params.scale_col_shift;
    const int64_t run_col = col + (own_slot() * kLanes - place_in_run()) * kVectorWidth;
    live_ = run_col < params.cols;
    address_ = params.scales + row_offset + (run_col >> shift) * params.scale_col_stride;
  }

  __device__ void load() {
    if (given() && live_) scale_ = *address_;
  }

  __device__ void finish(const typename V::Chunk (&held)[V::kHeld], float (&inverses)[V::kHeld]) {
    if (!given()) {
      float own = 0.0F;
#pragma unroll
      for (int slot = 0; slot < V::kHeld; ++slot) {
        const float amax = max_over_lanes(held[slot].amax(params_.source), lanes());
        if (slot == own_slot()) own = amax;
      }
      if (live_) scale_ = dynamic_scale<kDtype>(params_.rule, own);
      if (live_ && place_in_run() < V::kHeld) *address_ = scale_;
    }
    const float inverse = inverse_of(scale_);
#pragma unroll
    for (int slot = 0; slot < V::kHeld; ++slot) {
      inverses[slot] = V::kHeld == 1 ? inverse : __shfl_sync(kWholeWarp, inverse, slot, V::kHeld);
    }
  }

 private:
  static constexpr int kGroupShift = std::countr_zero(unsigned{kScaleBlock});
  static constexpr ng_format kDtype = V::kOutput == Output::kInt4 ? NG_INT4 : NG_E4M3;

  __device__ bool given() const {
    return kDtype == NG_INT4 ? params_.static_scale : V::kOutput == Output::kStatic;
  }
  __device__ int lanes() const {
    return (kDtype == NG_INT4 ? 1 << params_.scale_col_shift : kScaleBlock) / kVectorWidth;
  }
  __device__ int place_in_run() const { return static_cast<int>(threadIdx.x) & (lanes() - 1); }
  __device__ static int own_slot() { return static_cast<int>(threadIdx.x % V::kHeld); }

  const Params& params_;
  float* address_;
  float scale_ = 1.0F;
  bool live_;
};

// The inverse scale of each chunk, where the CTA holds a whole row.
template <class V>
class RowScale {
 public:
  __device__ RowScale(const Params& params, int64_t row_offset, int64_t /*col*/)
      : params_(params), address_(params.scales + row_offset) {}

  __device__ void load() {}

  __device__ void finish(const typename V::Chunk (&held)[V::kHeld], float (&inverses)[V::kHeld]) {
    float amax = 0.0F;
#pragma unroll
    for (const auto& chunk : held) amax = max_nan(amax, chunk.amax(params_.source));
    const float scale = dynamic_scale(params_.rule, amax_over_cta(amax));
    if (threadIdx.x == 0) *address_ = scale;
    const float inverse = inverse_of(scale);
#pragma unroll
    for (float& each : inverses) each = inverse;
  }

 private:
  const Params& params_;
  float* address_;
};

template <class V>
__device__ __forceinline__ void convert_segment(const Params& params, uint32_t group, uint32_t row,
                                                uint32_t segment) {
  using Chunk = typename V::Chunk;
  constexpr bool kScaled = V::kOutput != Output::kFloat;
  const Source& source = params.source;
  const uint32_t member = V::kWholeRows ? threadIdx.x : threadIdx.x % kLanes;
  const int step = (V::kWholeRows ? static_cast<int>(blockDim.x) : kLanes) * Chunk::kWidth;
  const int64_t col = int64_t{segment} * V::kWarpCols + member * Chunk::kWidth;
  const auto cols_left = static_cast<int>(min(params.cols - col, int64_t{INT32_MAX}));
  const int64_t x_offset = params.x_strides.at(group, row) + col;
  const int64_t out_offset = params.out_strides.at(group, row) + col;
  const int64_t scale_offset =
      params.scale_strides.at(group, static_cast<uint32_t>(uint64_t{row} >> params.scale_row_shift));
  std::conditional_t<V::kWholeRows, RowScale<V>, RunScales<V>> scales(params, scale_offset, col);

  // Always true. Without it, ptxas moves the wait above the arithmetic.
  if (!V::kSmall || x_offset + out_offset + scale_offset != INT64_MIN) ptx::griddepcontrol_wait();

  Chunk held[V::kHeld];
#pragma unroll
  for (int slot = 0; slot < V::kHeld; ++slot) {
    if (slot * step < cols_left) held[slot].load(source, x_offset + slot * step);
  }
  if constexpr (kScaled) scales.load();
#pragma unroll
  for (Chunk& chunk : held) chunk.finish(source);
  float inverses[V::kHeld];
  if constexpr (kScaled) scales.finish(held, inverses);

#pragma unroll
  for (int slot = 0; slot < V::kHeld; ++slot) {
    if (slot * step >= cols_left) break;
    const int64_t offset = out_offset + slot * step;
    const auto values = held[slot].floats(source);
    if constexpr (!kScaled) {
      store_floats(params.out, offset, values.values, source.dtype);
    } else if constexpr (V::kOutput == Output::kInt4) {
      store_int4(params.out, offset, values, inverses[slot]);
    } else {
      store_e4m3(params.out, offset, values, inverses[slot]);
    }
  }
}

// The live rows of a batch of groups, numbered through the batch. The whole warp must use it together.
struct LiveRows {
  uint32_t begin = 0, end = 0;  // of this lane's group

  __device__ void read(const Params& params, uint32_t first_group) {
    const uint32_t lane = threadIdx.x % kLanes;
    const uint32_t group = first_group + lane;
    const View& counts = params.counts;
    const int64_t given = group < params.groups ? load_integer(counts, group * counts.col_stride) : 0;
    const auto count = static_cast<uint32_t>(max(int64_t{0}, min(given, int64_t{params.rows})));
    end = sum_up_to_own_lane(count);
    begin = end - count;
  }

  __device__ uint32_t total() const { return __shfl_sync(kWholeWarp, end, kLanes - 1); }
  __device__ uint32_t group_of(uint32_t number) const {
    return __popc(__ballot_sync(kWholeWarp, end <= number));
  }
  __device__ uint32_t first_of(uint32_t group) const { return __shfl_sync(kWholeWarp, begin, group); }
};

template <class V>
__global__ void __launch_bounds__(kMaxThreads, 1) segment_kernel(const __grid_constant__ Params params) {
  ptx::griddepcontrol_launch_dependents();
  constexpr int kWarps = kSegmentThreads / kLanes;
  const uint32_t team = V::kWholeRows ? blockIdx.x : blockIdx.x * kWarps + warp_index();
  const uint32_t teams = V::kWholeRows ? gridDim.x : gridDim.x * kWarps;
  const uint32_t segments = V::kWholeRows ? 1 : params.segments;
  const bool masked = !V::kSmall && params.masked;

  uint32_t first_group = masked ? blockIdx.y * kLanes : 0;
  do {
    LiveRows live;
    if (masked) {
      ptx::griddepcontrol_wait();
      live.read(params, first_group);
    }
    const uint32_t units = (masked ? live.total() : params.groups * params.rows) * segments;
#pragma unroll 1
    for (uint32_t unit = team; unit < units; unit += teams) {
      const uint32_t number = unit / segments;
      const uint32_t group = masked ? live.group_of(number) : number / params.rows;
      const uint32_t row = number - (masked ? live.first_of(group) : group * params.rows);
      convert_segment<V>(params, first_group + group, row, unit - number * segments);
    }
    first_group += gridDim.y * kLanes;
  } while (masked && first_group < params.groups);
}

// A scale block's side is a power of two or a whole axis.
int shift_of(int64_t block) { return std::bit_width(static_cast<uint64_t>(block - 1)); }

template <class V>
void launch_segments(const Job& job, const Context& context) {
  const View& x = job.x;
  const Scales& scales = job.out.scales;
  const int64_t warps_in_row = ceil_div(x.cols, V::kWarpCols);
  const int64_t segments = V::kWholeRows ? 1 : warps_in_row;
  require(x.groups * x.rows * segments <= kMostTeams, "the input has ", x.groups * x.rows, " rows of ",
          x.cols, " columns; one call takes at most ", kMostTeams / segments, " such rows");
  const int threads = V::kWholeRows ? static_cast<int>(warps_in_row) * kLanes : kSegmentThreads;
  const int teams_in_cta = V::kWholeRows ? 1 : kSegmentThreads / kLanes;

  const bool masked = job.counts.present();
  const int64_t groups_in_batch = masked ? std::min<int64_t>(x.groups, kLanes) : x.groups;
  Grid grid = job.grid(ceil_div(groups_in_batch * x.rows * segments, teams_in_cta), threads);
  if (masked) {
    const auto most = static_cast<int>(job.grid(job.sms * (kMaxThreads / threads), threads).ctas.x);
    grid.ctas.y =
        static_cast<unsigned>(std::min<int64_t>(ceil_div(x.groups, kLanes), std::min(most, kMaxGridRows)));
    grid.ctas.x = std::min(grid.ctas.x, most / grid.ctas.y);
  }
  launch(segment_kernel<V>, grid, context.stream,
         Params{.source = job.source,
                .out = job.out.data,
                .scales = scales.data,
                .x_strides = {x.group_stride, x.row_stride},
                .out_strides = {job.out.group_stride, job.out.row_stride},
                .scale_strides = {scales.group_stride, scales.row_stride},
                .scale_col_stride = scales.col_stride,
                .cols = x.cols,
                .groups = static_cast<uint32_t>(x.groups),
                .rows = static_cast<uint32_t>(x.rows),
                .segments = static_cast<uint32_t>(segments),
                .scale_row_shift = shift_of(scales.block_rows),
                .scale_col_shift = shift_of(scales.block_cols),
                .rule = job.rule,
                .static_scale = job.static_scale,
                .masked = masked,
                .counts = job.counts});
}

template <class Chunk>
bool reads(const Job& job) {
  if constexpr (std::is_same_v<Chunk, HalfChunk> || std::is_same_v<Chunk, FloatChunk>) {
    return job.vectorised() && (job.x.dtype == NG_FLOAT32) == std::is_same_v<Chunk, FloatChunk>;
  } else if constexpr (requires { Chunk::gate; }) {
    return reads<decltype(Chunk::gate)>(job);
  } else {
    return true;
  }
}

template <class V>
bool suits(const Job& job) {
  const View& x = job.x;
  const Scales& scales = job.out.scales;
  if (job.gated() != requires { V::Chunk::gate; } || !reads<typename V::Chunk>(job)) return false;
  if (V::kSmall && (job.counts.present() || x.groups * x.rows * x.cols > kLargestSmallJob)) return false;
  if (job.out.dtype == NG_INT4) return V::kOutput == Output::kInt4;
  if (job.out.dtype != NG_E4M3) return V::kOutput == Output::kFloat;
  if (x.groups * x.rows * ceil_div(x.cols, V::kWarpCols) > kMostTeams) return false;
  if (job.static_scale) return V::kOutput == Output::kStatic;
  if (scales.block_rows != 1) return false;
  if (scales.block_cols == kScaleBlock) return V::kOutput == Output::kGroups;
  return V::kWholeRows && x.cols <= kMaxThreads / kLanes * V::kWarpCols;
}

// A job goes to the first variant that suits it.
template <class... Variants>
struct Menu {
  static void load() {
    // Asking for any shared memory also asks for the largest carve-out, without which a GEMM's CTA could
    // not join the SM. It leaves too little L1 for the loads that a large job needs in flight.
    (load_kernel(segment_kernel<Variants>, Variants::kSmall ? 1 : 0), ...);
  }

  static bool can_run(const Job& job) { return (suits<Variants>(job) || ...); }

  static void run(const Job& job, const Context& context) {
    static_cast<void>(((suits<Variants>(job) && (launch_segments<Variants>(job, context), true)) || ...));
  }
};

using Kernels =
    Menu<Variant<HalfChunk, Output::kGroups, true>, Variant<HalfChunk, Output::kRows, true>,
         Variant<HalfChunk, Output::kStatic, true>, Variant<HalfChunk, Output::kGroups>,
         Variant<HalfChunk, Output::kRows>, Variant<HalfChunk, Output::kStatic>,
         Variant<FloatChunk, Output::kGroups>, Variant<FloatChunk, Output::kRows>,
         Variant<FloatChunk, Output::kStatic>, Variant<HalfChunk, Output::kInt4>,
         Variant<LooseChunk<kVectorWidth>, Output::kInt4>, Variant<Gated<HalfChunk>, Output::kGroups>,
         Variant<Gated<HalfChunk>, Output::kRows>, Variant<Gated<HalfChunk>, Output::kFloat>,
         Variant<Gated<FloatChunk>, Output::kGroups>, Variant<Gated<FloatChunk>, Output::kRows>,
         Variant<Gated<FloatChunk>, Output::kFloat>, Variant<Gated<ScalarChunk>, Output::kFloat>>;

}  // namespace

void load_segment_kernels() { Kernels::load(); }

bool segments_can_run(const Job& job) { return Kernels::can_run(job); }

void run_segments(const Job& job, const Context& context) { Kernels::run(job, context); }

}  // namespace ng::gpu
