// One kernel serves every layout. A team of 1 to 256 threads owns a scale block and takes it in rounds, a
// round being what the team's registers hold. A group, a 128 x 128 block of 16-bit values or a row of up to
// 16384 of them is one round, and is read once; a block of a few rounds is read again from the cache.
//
// A larger block is shared between several teams and takes two launches: in the first each team leaves the
// amax of its share in the workspace, and in the second each combines them. So nothing is zeroed and nobody
// waits.
#include "cuda/quantize/quantize.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/backend.hpp"
#include "cuda/parts/numbers.cuh"
#include "cuda/parts/warp.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/chunks.cuh"
#include "cuda/runtime/launch.hpp"

namespace ng::gpu {
namespace {

constexpr int kMinThreads = 128;
constexpr int kMaxTeamSize = 256;
constexpr int64_t kLargestUnsharedBlock = 65536;  // elements
constexpr int64_t kSmallestShare = 16384;         // elements
constexpr int64_t kMaxShares = 1024;              // enough teams to fill a GPU, and few amaxes to combine

enum class Pass {
  kStatic,         // quantise with the given scales
  kWhole,          // find each block's amax, then quantise
  kMeasureShares,  // write each share's amax
  kApplyShares,    // combine those, then quantise
};

// How a tensor falls into scale blocks, and those into shares.
struct Blocks {
  int64_t rows, cols;  // of a whole block
  int64_t down, across, count;
  int shares;

  explicit Blocks(const QuantizeProblem& problem)
      : rows(std::min(problem.out.scales.block_rows, problem.x.rows)),
        cols(std::min(problem.out.scales.block_cols, problem.x.cols)),
        down(ceil_div(problem.x.rows, rows)),
        across(ceil_div(problem.x.cols, cols)),
        count(problem.x.groups * down * across),
        shares(rows * cols <= kLargestUnsharedBlock
                   ? 1
                   : static_cast<int>(std::min(ceil_div(rows * cols, kSmallestShare), kMaxShares))) {}
};

struct Params {
  QuantizeProblem problem;
  Blocks blocks;
  Pass pass;
  float* share_amax;  // [blocks.count, blocks.shares]
  int team_size;      // a power of two; a team larger than a warp is a whole thread block
  int row_step;       // a thread's next chunk lies this many rows
  int col_step;       // and columns further on, wrapping at the block's edge
};

// The live part of one scale block.
struct Block {
  int64_t rows, cols;
  int64_t x_offset, out_offset;
  float* scale;
};

__device__ __forceinline__ int64_t clamp_length(int64_t length, int64_t most) {
  return max(int64_t{0}, min(length, most));
}

__device__ __forceinline__ Block locate(const Params& params, int64_t index) {
  const View& x = params.problem.x;
  const View& out = params.problem.out;
  const View& counts = params.problem.counts;
  const Blocks& blocks = params.blocks;
  const int64_t band = index / blocks.across;
  const int64_t group = band / blocks.down;
  const int64_t down = band - group * blocks.down;
  const int64_t across = index - band * blocks.across;
  const int64_t row = down * blocks.rows;
  const int64_t col = across * blocks.cols;

  const int64_t live_rows =
      counts.present() ? clamp_length(load_integer(counts, counts.offset(0, 0, group)), x.rows) : x.rows;
  const Scales& scales = out.scales;
  return {.rows = clamp_length(live_rows - row, blocks.rows),
          .cols = clamp_length(x.cols - col, blocks.cols),
          .x_offset = group * x.group_stride + row * x.row_stride + col,
          .out_offset = group * out.group_stride + row * out.row_stride + col,
          .scale = scales.data + group * scales.group_stride + down * scales.row_stride +
                   across * scales.col_stride};
}

// Calls visit(slot, row, col) for each of a thread's live chunks in one round. `first` is where the first of
// them starts, counting the elements of a whole block row by row.
template <class Chunk, class Visit>
__device__ __forceinline__ void for_each_chunk(const Params& params, const Block& block, int64_t first,
                                               Visit visit) {
  int64_t row = first < params.blocks.cols ? 0 : first / params.blocks.cols;
  int64_t col = first - row * params.blocks.cols;
#pragma unroll
  for (int slot = 0; slot < Chunk::kHeld; ++slot) {
    if (row < block.rows && col < block.cols) visit(slot, row, col);
    row += params.row_step;
    col += params.col_step;
    if (col >= params.blocks.cols) {
      col -= params.blocks.cols;
      ++row;
    }
  }
}

// Every thread of the thread block must call this, once.
__device__ __forceinline__ float team_max(float value, int team_size) {
  __shared__ float warp_max[kMaxTeamSize / kLanes];
  for (int step = 1; step < team_size && step < kLanes; step *= 2) {
    value = max_nan(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  if (team_size <= kLanes) return value;
  if (threadIdx.x % kLanes == 0) warp_max[threadIdx.x / kLanes] = value;
  __syncthreads();
  for (int warp = 0; warp < team_size / kLanes; ++warp) value = max_nan(value, warp_max[warp]);
  return value;
}

__device__ __forceinline__ float dynamic_scale(const QuantizeProblem& problem, float amax) {
  const float scale = scale_for(problem.amax_limit > 0.0F ? min_nan(amax, problem.amax_limit) : amax);
  if (!problem.pow2 || isnan(scale)) return scale;
  constexpr uint32_t kMantissa = 0x007FFFFFU;  // any bit set here carries into the exponent
  return __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
}

template <class Chunk>
__global__ void __launch_bounds__(kMaxTeamSize, 3) quantize_kernel(const __grid_constant__ Params params) {
  const View& x = params.problem.x;
  const View& out = params.problem.out;
  const int shares = params.blocks.shares;
  const int64_t thread = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t team = thread >> (__ffs(params.team_size) - 1);
  const int member = static_cast<int>(threadIdx.x) & (params.team_size - 1);
  const int64_t index = shares == 1 ? team : team / shares;
  const int share = static_cast<int>(team - index * shares);

  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  // Teams past the last block stay, with no rows, because their warp's shuffles need them.
  const bool has_block = index < params.blocks.count;
  const Block block = has_block ? locate(params, index) : Block{};

  // A block's shares take its rounds in turn, so they stay even whatever the count of live rows.
  const int round_elements = params.team_size * Chunk::kHeld * Chunk::kWidth;
  const int64_t begin = share * round_elements + member * Chunk::kWidth;
  const int64_t end = block.rows * params.blocks.cols;
  const int stride = shares * round_elements;

  Chunk held[Chunk::kHeld];
  const auto load_round = [&](int64_t first) {
#pragma unroll
    for (Chunk& chunk : held) chunk = {};
    for_each_chunk<Chunk>(params, block, first, [&](int slot, int64_t row, int64_t col) {
      held[slot].load(x, block.x_offset + row * x.row_stride + col);
    });
  };

  float amax = 0.0F;
  if (params.pass == Pass::kWhole || params.pass == Pass::kMeasureShares) {
    for (int64_t first = begin; first < end; first += stride) {
      load_round(first);
#pragma unroll
      for (const Chunk& chunk : held) amax = max_nan(amax, chunk.amax(x.format));
    }
  } else if (params.pass == Pass::kApplyShares && has_block) {
    for (int other = member; other < shares; other += params.team_size) {
      amax = max_nan(amax, params.share_amax[index * shares + other]);
    }
  }
  if (params.pass != Pass::kStatic) amax = team_max(amax, params.team_size);

  if (!has_block) return;
  if (params.pass == Pass::kMeasureShares) {
    if (member == 0) params.share_amax[team] = amax;
    return;
  }
  // A dead row's own scales are left alone, like its data.
  if (block.rows == 0 && out.scales.block_rows == 1) return;
  const float scale = params.pass == Pass::kStatic ? *block.scale : dynamic_scale(params.problem, amax);
  if (params.pass != Pass::kStatic && share == 0 && member == 0) *block.scale = scale;

  const float inverse = inverse_of(scale);
  const bool still_held = params.pass == Pass::kWhole && end <= stride;
  for (int64_t first = begin; first < end; first += stride) {
    if (!still_held) load_round(first);
    for_each_chunk<Chunk>(params, block, first, [&](int slot, int64_t row, int64_t col) {
      held[slot].store(static_cast<uint8_t*>(out.data) + block.out_offset + row * out.row_stride + col,
                       x.format, inverse);
    });
  }
}

bool is_empty(const QuantizeProblem& problem) {
  return problem.x.groups == 0 || problem.x.rows == 0 || problem.x.cols == 0;
}

bool rows_are_whole_chunks(const View& view, int width) {
  const auto vector_bytes = static_cast<uintptr_t>(std::min(width * element_bytes(view.format), 16));
  return reinterpret_cast<uintptr_t>(view.data) % vector_bytes == 0 && view.cols % width == 0 &&
         view.row_stride % width == 0 && view.group_stride % width == 0;
}

template <class Chunk>
bool can_use(const QuantizeProblem& problem) {
  return rows_are_whole_chunks(problem.x, Chunk::kWidth) &&
         rows_are_whole_chunks(problem.out, Chunk::kWidth) &&
         problem.out.scales.block_cols % Chunk::kWidth == 0;
}

template <class Chunk>
void launch_passes(const QuantizeProblem& problem, const Context& context) {
  const Blocks blocks(problem);
  const int64_t threads_for_one_round = ceil_div(blocks.rows * blocks.cols, Chunk::kHeld * Chunk::kWidth);
  const auto team_size = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(threads_for_one_round, kMaxTeamSize))));
  const int threads = team_size > kLanes ? team_size : kMinThreads;
  const Grid grid{dim3(static_cast<unsigned>(ceil_div(blocks.count * blocks.shares, threads / team_size))),
                  dim3(threads)};
  const int64_t step = team_size * Chunk::kWidth;
  const auto run = [&](Pass pass) {
    launch(quantize_kernel<Chunk>, grid, context.stream,
           Params{.problem = problem,
                  .blocks = blocks,
                  .pass = pass,
                  .share_amax = static_cast<float*>(context.workspace),
                  .team_size = team_size,
                  .row_step = static_cast<int>(step / blocks.cols),
                  .col_step = static_cast<int>(step % blocks.cols)});
  };

  if (problem.static_scale) {
    run(Pass::kStatic);
  } else if (blocks.shares == 1) {
    run(Pass::kWhole);
  } else {
    run(Pass::kMeasureShares);
    run(Pass::kApplyShares);
  }
}

}  // namespace

void load_quantize_kernels() {
  load_kernel(quantize_kernel<HalfChunk>);
  load_kernel(quantize_kernel<FloatChunk>);
  load_kernel(quantize_kernel<ScalarChunk>);
}

size_t quantize_workspace(const QuantizeProblem& problem) {
  if (is_empty(problem) || problem.static_scale) return 0;
  const Blocks blocks(problem);
  return blocks.shares == 1 ? 0 : static_cast<size_t>(blocks.count * blocks.shares) * sizeof(float);
}

void quantize(const QuantizeProblem& problem, const Context& context) {
  require_workspace(context, quantize_workspace(problem));
  if (is_empty(problem)) return;
  if (problem.x.format == NG_FLOAT32 && can_use<FloatChunk>(problem)) {
    launch_passes<FloatChunk>(problem, context);
  } else if (problem.x.format != NG_FLOAT32 && can_use<HalfChunk>(problem)) {
    launch_passes<HalfChunk>(problem, context);
  } else {
    launch_passes<ScalarChunk>(problem, context);
  }
}

}  // namespace ng::gpu
