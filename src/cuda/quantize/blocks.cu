// The general kernel, for any layout of scales. A team of 1 to 256 threads owns a scale block and takes it in
// rounds, a round being what the team's registers hold. A 128 x 128 block of 16-bit values is one round, and
// is read once; a block of a few rounds is read again from the cache.
//
// A larger block is shared between several teams and takes two launches: in the first each team leaves the
// amax of its share in the workspace, and in the second each combines them. So nothing is zeroed and nobody
// waits.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "cuda/ptx/grid.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/job.hpp"

namespace ng::gpu {
namespace {

constexpr int kMinThreads = 128;
constexpr int kMaxTeamSize = 256;
constexpr int64_t kLargestUnsharedBlock = 65536;  // elements
constexpr int64_t kSmallestShare = 16384;         // elements
constexpr int64_t kMaxShares = 1024;              // enough teams to fill a GPU, and few amaxes to combine

template <class Chunk>
constexpr int kHeld = std::min(32 / Chunk::kRegisters, 8);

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

  explicit Blocks(const Job& job)
      : rows(std::min(job.out.scales.block_rows, job.x.rows)),
        cols(std::min(job.out.scales.block_cols, job.x.cols)),
        down(ceil_div(job.x.rows, rows)),
        across(ceil_div(job.x.cols, cols)),
        count(job.x.groups * down * across),
        shares(rows * cols <= kLargestUnsharedBlock
                   ? 1
                   : static_cast<int>(std::min(ceil_div(rows * cols, kSmallestShare), kMaxShares))) {}
};

struct Params {
  Job job;
  Blocks blocks;
  Pass pass;
  int64_t tiles;
  float* share_amax;  // [blocks.count, blocks.shares]
  int team_size;      // a power of two; a team larger than a warp is a whole CTA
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
  const View& x = params.job.x;
  const View& out = params.job.out;
  const View& counts = params.job.counts;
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
  using Index = std::conditional_t<Chunk::kWidth == 1, uint64_t, uint32_t>;
  const int64_t first_row = first < params.blocks.cols ? 0 : first / params.blocks.cols;
  auto row = static_cast<Index>(first_row);
  auto col = static_cast<Index>(first - first_row * params.blocks.cols);
  const auto edge = static_cast<Index>(params.blocks.cols);
#pragma unroll
  for (int slot = 0; slot < kHeld<Chunk>; ++slot) {
    if (row < static_cast<Index>(block.rows) && col < static_cast<Index>(block.cols)) visit(slot, row, col);
    row += params.row_step;
    col += params.col_step;
    if (col >= edge) {
      col -= edge;
      ++row;
    }
  }
}

// `tile` numbers the work of one CTA.
template <class Chunk>
__device__ __forceinline__ void convert_tile(const Params& params, int64_t tile) {
  const View& x = params.job.x;
  const View& out = params.job.out;
  const Source& source = params.job.source;
  const int shares = params.blocks.shares;
  const int64_t team = (tile * blockDim.x + threadIdx.x) >> (__ffs(params.team_size) - 1);
  const int member = static_cast<int>(threadIdx.x) & (params.team_size - 1);
  const int64_t index = shares == 1 ? team : team / shares;
  const int share = static_cast<int>(team - index * shares);

  // Teams past the last block stay, with no rows, because their warp's shuffles need them.
  const bool has_block = index < params.blocks.count;
  const Block block = has_block ? locate(params, index) : Block{};

  // A block's shares take its rounds in turn, so they stay even whatever the count of live rows.
  const int round_elements = params.team_size * kHeld<Chunk> * Chunk::kWidth;
  const int64_t begin = share * round_elements + member * Chunk::kWidth;
  const int64_t end = block.rows * params.blocks.cols;
  const int stride = shares * round_elements;

  Chunk held[kHeld<Chunk>];
  const auto load_round = [&](int64_t first) {
#pragma unroll
    for (Chunk& chunk : held) chunk = {};
    for_each_chunk<Chunk>(params, block, first, [&](int slot, int64_t row, int64_t col) {
      held[slot].load(source, block.x_offset + row * x.row_stride + col);
    });
#pragma unroll
    for (Chunk& chunk : held) chunk.finish(source);
  };

  float amax = 0.0F;
  if (params.pass == Pass::kWhole || params.pass == Pass::kMeasureShares) {
    for (int64_t first = begin; first < end; first += stride) {
      load_round(first);
#pragma unroll
      for (const Chunk& chunk : held) amax = max_nan(amax, chunk.amax(source));
    }
  } else if (params.pass == Pass::kApplyShares && has_block) {
    for (int other = member; other < shares; other += params.team_size) {
      amax = max_nan(amax, params.share_amax[index * shares + other]);
    }
  }
  if (params.pass != Pass::kStatic) {
    amax = params.team_size > kLanes ? amax_over_cta(amax) : max_over_lanes(amax, params.team_size);
  }

  if (!has_block) return;
  if (params.pass == Pass::kMeasureShares) {
    if (member == 0) params.share_amax[team] = amax;
    return;
  }
  // A dead row's own scales are left alone, like its data.
  if (block.rows == 0 && out.scales.block_rows == 1) return;
  const float scale = params.pass == Pass::kStatic ? *block.scale : dynamic_scale(params.job.rule, amax);
  if (params.pass != Pass::kStatic && share == 0 && member == 0) *block.scale = scale;

  const float inverse = inverse_of(scale);
  const bool still_held = params.pass == Pass::kWhole && end <= stride;
  for (int64_t first = begin; first < end; first += stride) {
    if (!still_held) load_round(first);
    for_each_chunk<Chunk>(params, block, first, [&](int slot, int64_t row, int64_t col) {
      store_e4m3(out.data, block.out_offset + row * out.row_stride + col, held[slot].floats(source), inverse);
    });
  }
}

template <class Chunk>
__global__ void __launch_bounds__(kMaxTeamSize, 3) block_kernel(const __grid_constant__ Params params) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    // The second launch starts with what the first read last, which is still in L2.
    convert_tile<Chunk>(params, params.pass == Pass::kApplyShares ? params.tiles - 1 - tile : tile);
  }
}

template <class Chunk>
void launch_passes(const Job& job, const Context& context) {
  const Blocks blocks(job);
  const int64_t threads_for_one_round = ceil_div(blocks.rows * blocks.cols, kHeld<Chunk> * Chunk::kWidth);
  const auto team_size = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(threads_for_one_round, kMaxTeamSize))));
  const int threads = team_size > kLanes ? team_size : kMinThreads;
  const int64_t tiles = ceil_div(blocks.count * blocks.shares, threads / team_size);
  const int64_t step = team_size * Chunk::kWidth;
  const auto run = [&](Pass pass) {
    launch(block_kernel<Chunk>, job.grid(tiles, threads), context.stream,
           Params{.job = job,
                  .blocks = blocks,
                  .pass = pass,
                  .tiles = tiles,
                  .share_amax = static_cast<float*>(context.workspace),
                  .team_size = team_size,
                  .row_step = static_cast<int>(step / blocks.cols),
                  .col_step = static_cast<int>(step % blocks.cols)});
  };

  if (job.static_scale) {
    run(Pass::kStatic);
  } else if (blocks.shares == 1) {
    run(Pass::kWhole);
  } else {
    run(Pass::kMeasureShares);
    run(Pass::kApplyShares);
  }
}

template <class Input>
void launch_plain_or_gated(const Job& job, const Context& context) {
  if (job.gated()) {
    launch_passes<Gated<Input>>(job, context);
  } else {
    launch_passes<Input>(job, context);
  }
}

template <class... Inputs>
void load_plain_and_gated() {
  (load_kernel(block_kernel<Inputs>), ...);
  (load_kernel(block_kernel<Gated<Inputs>>), ...);
}

}  // namespace

void load_block_kernels() { load_plain_and_gated<HalfChunk, FloatChunk, ScalarChunk>(); }

size_t blocks_workspace(const Job& job) {
  const Blocks blocks(job);
  return blocks.shares == 1 ? 0 : static_cast<size_t>(blocks.count * blocks.shares) * sizeof(float);
}

void run_blocks(const Job& job, const Context& context) {
  // Vectors are placed by 32-bit indices.
  if (!job.vectorised() || std::max(job.x.rows, job.x.cols) > INT32_MAX) {
    launch_plain_or_gated<ScalarChunk>(job, context);
  } else if (job.x.dtype == NG_FLOAT32) {
    launch_plain_or_gated<FloatChunk>(job, context);
  } else {
    launch_plain_or_gated<HalfChunk>(job, context);
  }
}

}  // namespace ng::gpu
