// A warp reads its piece of a token once, and writes it to each of the token's rows. The scales are further
// pieces of the same kind.
#include "cuda/parts/numbers.cuh"
#include "cuda/rows/pieces.cuh"
#include "cuda/rows/rows.hpp"

namespace ng::gpu {
namespace {

constexpr int kLaneWords = 4;
constexpr int kPieceWords = kLaneWords * kLanes;

// A source and its target as matrices of words: vectors where both allow it, and otherwise elements.
struct Copy {
  View from, to;
  int word_bytes;
  int64_t pieces;
};

struct ScatterParams {
  View rows;
  Copy data, scales;
};

Copy copy_between(View from, View to) {
  auto word_bytes = static_cast<int>(bytes_of(from.dtype, 1));
  if (has_vector_rows(from) && has_vector_rows(to)) {
    const int word_elements = kVectorBytes / word_bytes;
    for (View* view : {&from, &to}) {
      view->cols /= word_elements;
      view->row_stride /= word_elements;
      view->group_stride /= word_elements;
    }
    word_bytes = kVectorBytes;
  }
  return {from, to, word_bytes, ceil_div(from.cols, kPieceWords)};
}

template <class Word>
__device__ __forceinline__ void scatter_piece(const View& rows, const Copy& copy, int64_t token,
                                              int64_t piece) {
  const View& from = copy.from;
  const View& to = copy.to;
  const int lane = lane_index();
  const int64_t first_col = piece * kPieceWords + lane;
  const int own_cols = static_cast<int>(min(from.cols - first_col, int64_t{kPieceWords}));

  for (int64_t slot = lane; slot - lane < rows.cols; slot += kLanes) {
    const int64_t row = slot < rows.cols ? load_integer(rows, rows.offset(0, token, slot)) : -1;
    unsigned pending = __ballot_sync(kWholeWarp, row >= 0 && row < to.groups * to.rows);
    if (pending == 0) continue;

    const Word* source = static_cast<const Word*>(from.data) + from.offset(0, token, first_col);
    Word words[kLaneWords]{};
#pragma unroll
    for (int word = 0; word < kLaneWords; ++word) {
      if (word * kLanes < own_cols) words[word] = source[word * kLanes * from.col_stride];
    }
    const int64_t inside = pending >> lane & 1 ? row : 0;
    const int64_t group = to.groups == 1 ? 0 : inside / to.rows;
    const int64_t row_start = to.offset(group, inside - group * to.rows, 0);
    while (pending != 0) {
      Word* target = static_cast<Word*>(to.data) + __shfl_sync(kWholeWarp, row_start, take_lane(pending)) +
                     first_col * to.col_stride;
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word) {
        if (word * kLanes < own_cols) target[word * kLanes * to.col_stride] = words[word];
      }
    }
  }
}

__global__ void __launch_bounds__(kPieceWarps* kLanes)
    scatter_kernel(const __grid_constant__ ScatterParams params) {
  const int64_t data_pieces = params.data.pieces;
  for_own_pieces(params.rows.rows, data_pieces + params.scales.pieces, [&](int64_t token, int64_t piece) {
    const Copy& copy = piece < data_pieces ? params.data : params.scales;
    if (piece >= data_pieces) piece -= data_pieces;
    switch (copy.word_bytes) {
      case sizeof(uint4):
        return scatter_piece<uint4>(params.rows, copy, token, piece);
      case sizeof(uint32_t):
        return scatter_piece<uint32_t>(params.rows, copy, token, piece);
      case sizeof(uint16_t):
        return scatter_piece<uint16_t>(params.rows, copy, token, piece);
      default:
        return scatter_piece<uint8_t>(params.rows, copy, token, piece);
    }
  });
}

}  // namespace

void load_scatter_kernels() { load_kernel(scatter_kernel); }

void run(const ScatterProblem& problem, const Placement& placement, void* /*workspace*/) {
  const ScatterParams params{problem.rows, copy_between(problem.x, problem.out),
                             copy_between(problem.scales, problem.out_scales)};
  const int64_t pieces = params.data.pieces + params.scales.pieces;
  if (problem.rows.rows == 0 || pieces == 0) return;
  launch(scatter_kernel, grid_for_pieces(problem.rows.rows, pieces), placement.stream, params);
}

}  // namespace ng::gpu
