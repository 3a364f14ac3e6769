// A warp sums its piece of a token's rows, several of which are in flight at a time. GEMMs are rounded
// before they are added, as on the CPU, so both give the same bits.
#include "cuda/parts/numbers.cuh"
#include "cuda/rows/pieces.cuh"
#include "cuda/rows/rows.hpp"

namespace ng::gpu {
namespace {

// Unless it is told, ptxas aims higher, and saves registers by adding some words before it loads the rest.
constexpr int kCtasOnSm = 6;

// A few warps need many loads in flight each. Once they fill the device, the work for each piece and each
// empty slot counts for more, so pieces are wider and rows are read one at a time.
struct Deep {
  static constexpr int kLaneWords = 2, kRowsInFlight = 4;
};

struct Wide {
  static constexpr int kLaneWords = 4, kRowsInFlight = 1;
  static constexpr int64_t kFewestPieces = 4096;
};

__device__ __forceinline__ void add_scaled(float& sum, float value, float weight) {
  sum = __fadd_rn(sum, __fmul_rn(value, weight));
}

// Words of eight elements, where x and out have 16-bit formats and rows of vectors.
template <ng_format kDtype>
struct Vectors {
  using Word = uint4;
  static constexpr int kElements = 8;

  static __device__ __forceinline__ Word load(const View& x, int64_t row_start, int64_t col) {
    return *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + row_start + col);
  }

  static __device__ __forceinline__ void unpack(Word word, ng_format dtype, float* values) {
    const uint32_t pairs[] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 two = unpack_pair(pairs[pair], dtype);
      values[2 * pair] = two.x;
      values[2 * pair + 1] = two.y;
    }
  }

  static __device__ __forceinline__ void unpack(const View& view, int64_t row, int64_t col, float* values) {
    unpack(load(view, row * view.row_stride, col), view.dtype, values);
  }

  static __device__ __forceinline__ void add(float* sums, Word word, float weight) {
    float values[kElements];
    unpack(word, kDtype, values);
#pragma unroll
    for (int i = 0; i < kElements; ++i) add_scaled(sums[i], values[i], weight);
  }
};

// Words of one element, for any formats and strides.
struct Elements {
  using Word = float;
  static constexpr int kElements = 1;

  static __device__ __forceinline__ Word load(const View& x, int64_t row_start, int64_t col) {
    return load_float(x, row_start + col * x.col_stride);
  }

  static __device__ __forceinline__ void add(float* sums, Word word, float weight) {
    add_scaled(*sums, word, weight);
  }

  static __device__ __forceinline__ void unpack(const View& view, int64_t row, int64_t col, float* values) {
    *values = load(view, row * view.row_stride, col);
  }
};

template <class Words, class Shape>
constexpr int kPieceCols = Shape::kLaneWords* kLanes* Words::kElements;

template <class Words, class Shape>
__device__ __forceinline__ void gather_piece(const ScaledGather& problem, int64_t token, int64_t piece) {
  constexpr int kLaneWords = Shape::kLaneWords;
  constexpr int kRowsInFlight = Shape::kRowsInFlight;
  constexpr int kWarpCols = kLanes * Words::kElements;
  const auto& [x, rows, weights, ids, out] = static_cast<const GatherProblem&>(problem);
  const int lane = lane_index();
  const int64_t first_col = piece * kPieceCols<Words, Shape> + lane * Words::kElements;
  const int own_cols = static_cast<int>(min(out.cols - first_col, int64_t{kPieceCols<Words, Shape>}));
  float sums[kLaneWords][Words::kElements]{};

  const int64_t slots = problem.in_order ? 1 : rows.cols;
  for (int64_t slot = lane; slot - lane < slots; slot += kLanes) {
    bool live = false;
    int64_t own_start = 0;
    float own_weight = 1.0F;
    if (slot < slots) {
      // First, because an FP32 weight is not waited for until it is used.
      if (weights.present()) own_weight = load_float(weights, weights.offset(0, token, slot));
      const int64_t row = problem.in_order ? token : load_integer(rows, rows.offset(0, token, slot));
      const int64_t id = ids.present() ? load_integer(ids, ids.offset(0, token, slot)) : 0;
      live = row >= 0 && row < x.rows && id >= 0;
      if (live) own_start = row * x.row_stride;
    }
    for (unsigned pending = __ballot_sync(kWholeWarp, live); pending != 0;) {
      const int count = __popc(pending);
      typename Words::Word words[kRowsInFlight][kLaneWords]{};
      float factors[kRowsInFlight];
#pragma unroll
      for (int term = 0; term < kRowsInFlight; ++term) {
        const int holder = term < count ? take_lane(pending) : 0;
        const int64_t row_start = __shfl_sync(kWholeWarp, own_start, holder);
        factors[term] = __shfl_sync(kWholeWarp, own_weight, holder);
#pragma unroll
        for (int word = 0; word < kLaneWords; ++word) {
          if (term < count && word * kWarpCols < own_cols) {
            words[term][word] = Words::load(x, row_start, first_col + word * kWarpCols);
          }
        }
      }
#pragma unroll
      for (int term = 0; term < kRowsInFlight; ++term) {
        if (term >= count) break;
#pragma unroll
        for (int word = 0; word < kLaneWords; ++word)
          Words::add(sums[word], words[term][word], factors[term]);
      }
    }
  }
#pragma unroll
  for (int word = 0; word < kLaneWords; ++word) {
    if (word * kWarpCols >= own_cols) break;
    const int64_t col = first_col + word * kWarpCols;
    float added[Words::kElements]{};
    if (problem.add.present()) Words::unpack(problem.add, token, col, added);
#pragma unroll
    for (int i = 0; i < Words::kElements; ++i) sums[word][i] = fmaf(sums[word][i], problem.scale, added[i]);
    store_floats(out.data, out.offset(0, token, col), sums[word], out.dtype);
  }
}

template <class Words, class Shape>
__global__ void __launch_bounds__(kPieceWarps* kLanes, kCtasOnSm)
    gather_kernel(const __grid_constant__ ScaledGather problem) {
  for_own_pieces(problem.out.rows, ceil_div(problem.out.cols, kPieceCols<Words, Shape>),
                 [&](int64_t token, int64_t piece) { gather_piece<Words, Shape>(problem, token, piece); });
}

template <class Words, class Shape>
void launch_gather(const ScaledGather& problem, const Placement& placement) {
  const Grid grid = grid_for_pieces(problem.out.rows, ceil_div(problem.out.cols, kPieceCols<Words, Shape>),
                                    placement.max_ctas());
  launch(gather_kernel<Words, Shape>, grid, placement.stream, problem);
}

template <ng_format kDtype>
void gather_vectors(const ScaledGather& problem, const Placement& placement) {
  using Words = Vectors<kDtype>;
  if (problem.out.rows * (problem.out.cols / kPieceCols<Words, Wide>) >= Wide::kFewestPieces) {
    launch_gather<Words, Wide>(problem, placement);
  } else {
    launch_gather<Words, Deep>(problem, placement);
  }
}

bool has_half_vectors(const View& view) { return view.dtype != NG_FLOAT32 && has_vector_rows(view); }

}  // namespace

void load_gather_kernels() {
  load_kernel(gather_kernel<Vectors<NG_BFLOAT16>, Deep>);
  load_kernel(gather_kernel<Vectors<NG_BFLOAT16>, Wide>);
  load_kernel(gather_kernel<Vectors<NG_FLOAT16>, Deep>);
  load_kernel(gather_kernel<Vectors<NG_FLOAT16>, Wide>);
  load_kernel(gather_kernel<Elements, Deep>);
}

void gather_rows(const ScaledGather& problem, const Placement& placement) {
  if (problem.out.rows == 0 || problem.out.cols == 0) return;
  if (!has_half_vectors(problem.x) || !has_half_vectors(problem.out) ||
      (problem.add.present() && !has_half_vectors(problem.add))) {
    launch_gather<Elements, Deep>(problem, placement);
  } else if (problem.x.dtype == NG_BFLOAT16) {
    gather_vectors<NG_BFLOAT16>(problem, placement);
  } else {
    gather_vectors<NG_FLOAT16>(problem, placement);
  }
}

}  // namespace ng::gpu
